//! Finds kinds by their names. A watch's state machine decides when to ask again and when to give up.

use std::{future::pending, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use kube_vigil_proto::{
    Ending, Failure, Input, Machine, Notice, Output, RequestId, Settings, Start,
};
use tokio::time::{Instant, sleep_until};

use crate::{
    ApiKind, Client, Error, ErrorKind, Reason, Result,
    failure::{classify, may_pass},
    kind::group_of,
};

/// What a [`Lookup`] is for.
#[derive(Clone)]
pub enum Wanted {
    /// As for [`Client::resolve`].
    One(String),
    /// As for [`Client::resolve_all`].
    All(Vec<String>),
    /// As for [`Client::resolve_kind`].
    Type {
        /// Such as `apps/v1`.
        api_version: String,
        /// Such as `Deployment`.
        kind: String,
    },
}

/// How long a [`Lookup`] goes on. The limits are those of a watch, and the default has none.
#[derive(Clone, Copy, Default)]
pub struct Patience {
    /// Retries in a row.
    pub retry_limit: Option<u32>,
    /// The least pause before each.
    pub retry_delay: Option<Duration>,
    /// How long attempts may keep failing.
    pub give_up_after: Option<Duration>,
    /// A kind whose CRD may yet be installed is waited for.
    pub awaits_crd: bool,
}

/// What a [`Lookup`] has come to.
pub enum Looked {
    /// There is at least one.
    Found(Vec<ApiKind>),
    /// An attempt failed, and another will follow.
    Retrying(Error),
}

type Outcome = Result<Vec<ApiKind>, (Failure, Error)>;

/// Asks for kinds, and goes on asking while the server cannot be reached or lacks them.
pub struct Lookup {
    client: Client,
    wanted: Wanted,
    machine: Machine,
    origin: Instant,
    attempt: Option<(RequestId, BoxFuture<'static, Outcome>)>,
    last_error: Option<Error>,
}

impl Lookup {
    /// Nothing is sent until [`Self::next`] is awaited.
    pub fn new(client: &Client, wanted: Wanted, patience: Patience) -> Self {
        let Patience { retry_limit, retry_delay, give_up_after, awaits_crd } = patience;
        let settings = Settings {
            start: Start::Lookup,
            retry_limit,
            retry_delay,
            give_up_after,
            awaits_kind: awaits_crd,
            ..Settings::default()
        };
        let machine = Machine::new(settings, fastrand::u64(..), Duration::ZERO);
        let (client, origin) = (client.clone(), Instant::now());
        Self { client, wanted, machine, origin, attempt: None, last_error: None }
    }

    /// Call it again for as long as it gives [`Looked::Retrying`].
    pub async fn next(&mut self) -> Result<Looked> {
        loop {
            match self.machine.poll_output() {
                Some(Output::Send(id, _)) => {
                    self.attempt = Some((id, self.wanted.clone().ask(self.client.clone()).boxed()));
                }
                Some(Output::Cancel { .. }) => self.attempt = None,
                Some(Output::Notice(Notice::ReconnectPending { .. })) => {
                    return Ok(Looked::Retrying(self.cause()));
                }
                Some(Output::End(ending)) => return Err(self.explain(ending)),
                Some(_) => {}
                None => {
                    if let Some(kinds) = self.wait().await {
                        return Ok(Looked::Found(kinds));
                    }
                }
            }
        }
    }

    /// Why no kind has been found so far.
    pub fn cause(&self) -> Error {
        let silence =
            || Error::new(ErrorKind::Timeout, format!("no answer from {}", self.client.server()));
        self.last_error.clone().unwrap_or_else(silence)
    }

    /// Waits for an answer, the link's return or the machine's deadline, and tells the machine.
    async fn wait(&mut self) -> Option<Vec<ApiKind>> {
        let deadline = self.machine.deadline().map(|at| sleep_until(self.origin + at));
        let answer = async {
            match &mut self.attempt {
                Some((id, attempt)) => (*id, attempt.await),
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            (id, outcome) = answer => {
                self.attempt = None;
                let (failure, error) = match outcome {
                    Ok(kinds) => return Some(kinds),
                    Err(fault) => fault,
                };
                self.last_error = Some(error);
                self.machine.handle(id, Input::Failed(failure), self.origin.elapsed());
            }
            () = self.client.clone().until_link_restored(), if self.machine.awaits_link() => {
                self.machine.link_restored(self.origin.elapsed());
            }
            Some(()) = OptionFuture::from(deadline) => self.machine.tick(self.origin.elapsed()),
        }
        None
    }

    fn explain(&self, ending: Ending) -> Error {
        let after = match ending {
            Ending::RetryLimit { failures: failures @ 2.. } => format!("{failures} attempts"),
            Ending::StaleTooLong => format!("{:.1} s", self.origin.elapsed().as_secs_f64()),
            _ => return self.cause(),
        };
        let what = format!("gave up after {after}, looking up the kind");
        self.cause().context(what).with_kind(ErrorKind::GaveUp)
    }
}

impl Wanted {
    async fn ask(self, client: Client) -> Outcome {
        let outcome = match &self {
            Self::One(name) => client.resolve_name(name, false).await.map(|kind| vec![kind]),
            Self::All(names) => client.resolve_names(names, false).await,
            Self::Type { api_version, kind } => {
                client.resolve_type(api_version, kind, false).await.map(|kind| vec![kind])
            }
        };
        let error = match outcome {
            Ok(kinds) => return Ok(kinds),
            Err(error) => error,
        };
        let failure = if error.kind() == ErrorKind::UnknownKind
            && self.may_be_installed(&client, &error).await
        {
            Failure::Refused { code: 404, retry_after: None }
        } else if may_pass(&error) {
            classify(&error)
        } else {
            Failure::Setup
        };
        Err((failure, error))
    }

    /// Whether a CRD could bring what the server does not know.
    async fn may_be_installed(&self, client: &Client, unknown: &Error) -> bool {
        // A name that is close to a known one, and has no group, is far more likely a slip.
        let is_no_slip = |name: &String| {
            !matches!(unknown.reason(), Some(Reason::MisspeltKind { .. }))
                || name.matches('.').count() > 1
        };
        match self {
            Self::One(name) => is_no_slip(name),
            Self::All(names) => names.iter().any(is_no_slip),
            // Only a group with a dot can have CRDs. If it has the kind already, the version is wrong.
            Self::Type { api_version, kind } => {
                let group = group_of(api_version);
                let is_other_version =
                    |it: ApiKind| it.group() == group && it.api_version() != api_version;
                group.contains('.')
                    && is_no_slip(kind)
                    && !client.resolve(&format!("{kind}.{group}")).await.is_ok_and(is_other_version)
            }
        }
    }
}
