//! Finds kinds by their names. A watch's state machine decides when to ask again and when to give up.

use std::{convert::identity, future::pending, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use kube_vigil_proto::{
    Ending, Failure, Input, Machine, Notice, Output, RequestId, Settings, Start,
};
use tokio::time::{Instant, sleep_until, timeout};

use crate::{ApiKind, Client, Error, ErrorKind, Reason, Result, failure::classify, kind::group_of};

/// What a [`Lookup`] is for.
#[derive(Clone, Debug)]
pub(crate) enum Wanted {
    One(String),
    All(Vec<String>),
    #[cfg_attr(not(feature = "manifests"), expect(dead_code))]
    Type {
        api_version: String,
        kind: String,
    },
}

type Outcome = Result<Vec<ApiKind>, (Failure, Error)>;

/// A search for kinds that goes on while the server cannot be reached, with a watch's backoff. It
/// is made by [`Client::look_up`] or [`Client::look_up_all`]. By default it never gives up.
///
/// ```no_run
/// # async fn example(k8s: kube_vigil::Client) -> kube_vigil::Result<()> {
/// let lookup = k8s.look_up("certificates.cert-manager.io").await_crd();
/// let kind = lookup.on_retry(|error| eprintln!("{error}; retrying")).await?;
/// let certificates = k8s.dynamic(kind).watch();
/// # Ok(()) }
/// ```
#[derive(derive_more::Debug)]
#[must_use = "nothing is sent until this is awaited"]
#[debug("Lookup({wanted:?}, ..)")]
pub struct Lookup<T> {
    client: Client,
    wanted: Wanted,
    settings: Settings,
    timeout: Duration,
    started: Instant,
    on_retry: Box<dyn FnMut(&Error) + Send>,
    /// It is given at least one kind.
    finish: fn(Vec<ApiKind>) -> T,
}

impl Client {
    /// Like [`resolve`](Self::resolve), but it waits out faults.
    pub fn look_up(&self, name: impl Into<String>) -> Lookup<ApiKind> {
        Lookup::new(self, Wanted::One(name.into()), |mut kinds| kinds.remove(0))
    }

    /// Like [`resolve_all`](Self::resolve_all), but it waits out faults.
    pub fn look_up_all(
        &self,
        names: impl IntoIterator<Item = impl Into<String>>,
    ) -> Lookup<Vec<ApiKind>> {
        Lookup::new(self, Wanted::All(names.into_iter().map(Into::into).collect()), identity)
    }
}

impl<T> Lookup<T> {
    fn new(client: &Client, wanted: Wanted, finish: fn(Vec<ApiKind>) -> T) -> Self {
        let (client, settings) = (client.clone(), Settings::default());
        Self {
            client,
            wanted,
            settings,
            timeout: Duration::MAX,
            started: Instant::now(),
            on_retry: Box::new(|_| ()),
            finish,
        }
    }

    /// Also waits for a kind that the server lacks, unless its name [looks
    /// misspelt](Reason::MisspeltKind).
    pub fn await_crd(mut self) -> Self {
        self.settings.awaits_kind = true;
        self
    }

    /// As [`Query::retry_limit`](crate::Query::retry_limit).
    pub fn retry_limit(mut self, retries: u32) -> Self {
        self.settings.retry_limit = Some(retries);
        self
    }

    /// As [`Query::retry_delay`](crate::Query::retry_delay).
    pub fn retry_delay(mut self, delay: Duration) -> Self {
        self.settings.retry_delay = Some(delay);
        self
    }

    /// As [`Query::give_up_after`](crate::Query::give_up_after).
    pub fn give_up_after(mut self, limit: Duration) -> Self {
        self.settings.give_up_after = Some(limit);
        self
    }

    /// Fails after this long with [`ErrorKind::Timeout`], or with [`ErrorKind::UnknownKind`] if a
    /// CRD has not come. Zero allows one attempt, however long it takes.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = limit;
        self
    }

    /// Counts the [`timeout`](Self::timeout) from this earlier time, so that it covers connecting too.
    pub fn started_at(mut self, time: std::time::Instant) -> Self {
        self.started = time.into();
        self
    }

    /// Tells `listener` of each failed attempt that another will follow. It must not block.
    pub fn on_retry(mut self, listener: impl FnMut(&Error) + Send + 'static) -> Self {
        self.on_retry = Box::new(listener);
        self
    }

    async fn run(self) -> Result<T> {
        let Self {
            client,
            wanted,
            mut settings,
            timeout: mut limit,
            started,
            mut on_retry,
            finish,
        } = self;
        if limit.is_zero() {
            (settings.retry_limit, limit) = (Some(0), Duration::MAX);
        }
        let mut search = Search::new(client, wanted, settings);
        let searching = search.run(|error| {
            on_retry(&error);
            Ok(())
        });
        if let Ok(found) = timeout(limit.saturating_sub(started.elapsed()), searching).await {
            return found.map(finish);
        }
        let error =
            search.cause().context(format_args!("timed out after {limit:?}, looking up the kind"));
        Err(match error.kind() {
            ErrorKind::UnknownKind => error,
            _ => Error::new(ErrorKind::Timeout, error.to_string()),
        })
    }
}

impl<T: 'static> IntoFuture for Lookup<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}

/// A lookup that is under way.
pub(crate) struct Search {
    client: Client,
    wanted: Wanted,
    machine: Machine,
    origin: Instant,
    attempt: Option<(RequestId, BoxFuture<'static, Outcome>)>,
    last_error: Option<Error>,
}

impl Search {
    pub(crate) fn new(client: Client, wanted: Wanted, settings: Settings) -> Self {
        let settings = Settings { start: Start::Lookup, ..settings };
        let machine = Machine::new(settings, fastrand::u64(..), Duration::ZERO);
        Self { client, wanted, machine, origin: Instant::now(), attempt: None, last_error: None }
    }

    /// `before_retry` gets the cause, and ends the search by failing.
    pub(crate) async fn run(
        &mut self,
        mut before_retry: impl FnMut(Error) -> Result<()>,
    ) -> Result<Vec<ApiKind>> {
        loop {
            match self.machine.poll_output() {
                Some(Output::Send(id, _)) => {
                    self.attempt = Some((id, self.wanted.clone().ask(self.client.clone()).boxed()));
                }
                Some(Output::Cancel { .. }) => self.attempt = None,
                Some(Output::Notice(Notice::ReconnectPending { .. })) => {
                    before_retry(self.cause())?
                }
                Some(Output::End(ending)) => return Err(self.explain(ending)),
                Some(_) => {}
                None => {
                    if let Some(kinds) = self.wait().await {
                        return Ok(kinds);
                    }
                }
            }
        }
    }

    /// Why no kind has been found so far.
    pub(crate) fn cause(&self) -> Error {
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
        } else if error.is_transient() {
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
