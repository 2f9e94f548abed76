//! The requests that one watch has in flight, and the connections that they take.

use std::task::Context;

use kube_vigil_proto::{Output, Request, RequestId};

use super::{Monitor, exchange::Exchange, probe::Probe, source::Source};
use crate::{Client, connect::ConnectionHandle};

/// It waits until no exchange is being read.
pub(super) enum Command {
    /// What the state machine wants done with a request.
    Machine(Output),
    /// A probe was answered over this connection.
    Follow { connection: u64 },
}

#[derive(Default)]
pub(super) struct Requests {
    pub(super) exchanges: Vec<(RequestId, Exchange)>,
    /// Its answer is not read yet.
    next_page: Option<(RequestId, Exchange)>,
    /// The connection of the last watch.
    stream: ConnectionHandle,
    /// That of a probe since, which the next watch takes if it can.
    probed_over: Option<u64>,
}

impl Requests {
    pub(super) fn obey(
        &mut self,
        command: Command,
        client: &Client,
        source: &Source,
        monitor: &Monitor,
    ) {
        match command {
            Command::Follow { connection } => self.probed_over = Some(connection),
            Command::Machine(Output::Send(id, request)) => {
                let exchange = self.start(request, client, source, monitor);
                self.exchanges.push((id, exchange));
            }
            Command::Machine(Output::Cancel { id, evict }) => {
                let exchange = self.exchanges.extract_if(.., |(other, _)| *other == id).next();
                if evict {
                    exchange.as_ref().map_or(&self.stream, |(_, it)| &it.handle).evict();
                }
                self.next_page.take_if(|(other, _)| *other == id);
            }
            Command::Machine(Output::Prefetch(id, request)) => {
                self.next_page = Some((id, self.start(request, client, source, monitor)));
            }
            Command::Machine(Output::Read(id)) => {
                self.exchanges.extend(self.next_page.take_if(|(other, _)| *other == id));
            }
            Command::Machine(Output::Event(_) | Output::Notice(_) | Output::End(_)) => {}
        }
    }

    fn start(
        &mut self,
        request: Request,
        client: &Client,
        source: &Source,
        monitor: &Monitor,
    ) -> Exchange {
        let format = source.format_for(&request);
        let exchange = match request {
            Request::Probe { not_before } => {
                let probe = source.probe_forms().map(|forms| Probe {
                    subject: source.probe_subject(),
                    forms,
                    is_watch_only: source.is_watch_only(),
                    connection: self.stream.usable_connection(),
                    not_before: monitor.instant(not_before),
                });
                Exchange::probe(client, request, format, probe)
            }
            _ => {
                let http = source.request(&request);
                let connection = self.probed_over.or(self.stream.usable_connection());
                Exchange::start(client, request, format, http, connection)
            }
        };
        if let Request::Watch { .. } = exchange.request {
            (self.stream, self.probed_over) = (exchange.handle.clone(), None);
        }
        exchange
    }

    pub(super) fn answers_pings(&self) -> bool {
        self.stream.answers_pings()
    }

    pub(super) fn drop_finished(&mut self) {
        self.exchanges.retain(|(_, exchange)| !exchange.is_done());
    }

    /// Moves the page that was asked for early along, and with `all` every other request too.
    pub(super) fn poll_answers(&mut self, all: bool, cx: &mut Context<'_>) {
        let others = if all { &mut self.exchanges[..] } else { &mut [] };
        for (_, exchange) in others.iter_mut().chain(&mut self.next_page) {
            let _ = exchange.poll_answer(cx);
        }
    }
}
