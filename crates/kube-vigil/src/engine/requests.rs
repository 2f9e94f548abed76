//! The requests that one watch has in flight, and the connections that they take.

use std::task::Context;

use kube_vigil_proto::{Request, RequestId};

use super::{Monitor, exchange::Exchange, probe::Probe, source::Source};
use crate::{Client, connect::ConnectionHandle};

/// What the state machine wants done, or a page's token makes possible.
pub(super) enum Command {
    Send(RequestId, Request),
    Cancel {
        id: RequestId,
        evict: bool,
    },
    Prefetch {
        after: RequestId,
        token: String,
    },
    /// A probe was answered over this connection.
    Follow {
        connection: u64,
    },
}

#[derive(Default)]
pub(super) struct Requests {
    pub(super) exchanges: Vec<(RequestId, Exchange)>,
    /// Asked for as soon as its token is seen, so that the server works while we read. It is
    /// dropped with the page that it follows.
    next_page: Option<(RequestId, Exchange)>,
    /// The connection of the last watch.
    stream: ConnectionHandle,
    /// That of a probe since, which the next watch takes if it can.
    probed_over: Option<u64>,
}

impl Requests {
    /// Tells whether a new request was made.
    pub(super) fn obey(
        &mut self,
        command: Command,
        client: &Client,
        source: &Source,
        monitor: &Monitor,
    ) -> bool {
        match command {
            Command::Send(id, request) => {
                let prefetched =
                    self.next_page.take_if(|(_, exchange)| exchange.request == request);
                let is_new = prefetched.is_none();
                let exchange = match prefetched {
                    Some((_, exchange)) => exchange,
                    None => self.start(request, client, source, monitor),
                };
                self.exchanges.push((id, exchange));
                is_new
            }
            Command::Cancel { id, evict } => {
                let exchange = self.exchanges.extract_if(.., |(other, _)| *other == id).next();
                if evict {
                    exchange
                        .as_ref()
                        .map_or(&self.stream, |(_, exchange)| &exchange.handle)
                        .evict();
                }
                self.next_page.take_if(|(after, _)| *after == id);
                false
            }
            Command::Follow { connection } => {
                self.probed_over = Some(connection);
                false
            }
            Command::Prefetch { after, token } => {
                let page = self.exchanges.iter().find(|(id, _)| *id == after);
                // Audits and baselines are in no hurry.
                let Some(&Request::List { limit, metadata_only: false, .. }) =
                    page.map(|(_, it)| &it.request)
                else {
                    return false;
                };
                let next = Request::List {
                    limit,
                    exact: None,
                    page_token: Some(token),
                    metadata_only: false,
                };
                self.next_page = Some((after, self.start(next, client, source, monitor)));
                true
            }
        }
    }

    fn start(
        &mut self,
        request: Request,
        client: &Client,
        source: &Source,
        monitor: &Monitor,
    ) -> Exchange {
        let exchange = match request {
            Request::Probe { not_before } => {
                let probe = source.probe_forms().map(|forms| Probe {
                    subject: source.probe_subject(),
                    forms,
                    connection: self.stream.usable_connection(),
                    not_before: monitor.instant(not_before),
                });
                Exchange::probe(client, request, probe)
            }
            _ => {
                let http = source.request(&request);
                Exchange::start(
                    client,
                    request,
                    http,
                    self.probed_over.or(self.stream.usable_connection()),
                )
            }
        };
        if let Request::Watch { .. } = exchange.request {
            (self.stream, self.probed_over) = (exchange.handle.clone(), None);
        }
        exchange
    }

    pub(super) fn drop_finished(&mut self) {
        self.exchanges.retain(|(_, exchange)| !exchange.is_done());
    }

    /// Moves the page that was asked for early along, and with `all` every other request too.
    pub(super) fn poll_answers(&mut self, all: bool, cx: &mut Context<'_>) {
        let others = self.exchanges.iter_mut().filter(|_| all);
        for (_, exchange) in others.chain(&mut self.next_page) {
            let _ = exchange.poll_answer(cx);
        }
    }
}
