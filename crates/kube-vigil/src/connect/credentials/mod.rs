//! Keeps tokens, the client certificate and the CA current.

mod exec;
mod files;
mod oidc;

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::Instant;

use self::files::Files;
use super::{
    config::{Environment, Loader, Oidc, Profile},
    single_flight::SingleFlight,
    tls::{Identity, Settings, Tls},
};
use crate::{Error, ErrorKind, Result};

/// A request looks at the files again if they were last read this long ago.
const RECHECK: Duration = Duration::from_secs(5);
/// A credential is renewed this long before it expires, or halfway if it is shorter-lived.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
/// How long to use a credential that seemed expired on arrival: one of the clocks is wrong.
const SKEWED_LIFETIME: Duration = Duration::from_secs(60);

/// What one request presents and trusts.
pub(super) struct Credentials {
    pub(super) authorization: Option<HeaderValue>,
    pub(super) tls: Arc<Tls>,
}

pub(super) struct CredentialStore {
    environment: Environment,
    state: Mutex<State>,
    refresh: SingleFlight<Refreshed>,
}

#[derive(Clone)]
struct State {
    files: Files,
    issued: Option<Issued>,
    current: Arc<Credentials>,
    next_check: Instant,
}

/// What a plugin or an identity provider gave us.
#[derive(Clone)]
struct Issued {
    authorization: Option<HeaderValue>,
    identity: Option<Identity>,
    /// The latest one, which the kubeconfig may lack.
    refresh_token: Option<String>,
    /// By the wall clock, which also runs while the machine sleeps.
    renew_at: Option<SystemTime>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Trigger {
    Routine,
    FailedHandshake,
    Refusal,
}

#[derive(Clone)]
struct Refreshed {
    trigger: Trigger,
    problem: Option<Error>,
}

impl CredentialStore {
    pub(super) async fn start(
        profile: Profile,
        loader: Option<Loader>,
        environment: Environment,
    ) -> Result<Arc<Self>> {
        let files = Files::read(profile, loader)?;
        let issued = issue(&files, None, None, &environment).await?;
        let current = combine(&files, issued.as_ref(), None)?;
        let state = State { files, issued, current, next_check: Instant::now() + RECHECK };
        Ok(Arc::new(Self { environment, state: Mutex::new(state), refresh: SingleFlight::new() }))
    }

    /// If a refresh fails, these are the last good ones, and the server may judge them.
    pub(super) async fn current(self: &Arc<Self>) -> Arc<Credentials> {
        {
            let state = self.state.lock();
            if Instant::now() < state.next_check {
                return Arc::clone(&state.current);
            }
        }
        self.refresh.join(Arc::clone(self).run_refresh(Trigger::Routine)).await;
        self.latest()
    }

    /// After a 401: other credentials to try, or the reason why none could be had.
    pub(super) async fn after_refusal(
        self: &Arc<Self>,
        used: &Arc<Credentials>,
    ) -> Result<Option<Arc<Credentials>>> {
        let renewed = self.replace(used, Trigger::Refusal).await;
        renewed.map_err(|error| {
            error.context("the server refused the credentials (401), and renewing them failed")
        })
    }

    /// Other TLS settings to try, if the files have them.
    pub(super) async fn after_failed_handshake(
        self: &Arc<Self>,
        used: &Arc<Credentials>,
    ) -> Option<Arc<Credentials>> {
        let renewed = self.replace(used, Trigger::FailedHandshake).await.ok()??;
        (renewed.tls.serial != used.tls.serial).then_some(renewed)
    }

    pub(super) fn refresh_under_way(&self) -> Option<BoxFuture<'static, ()>> {
        Some(self.refresh.under_way()?.map(drop).boxed())
    }

    fn latest(&self) -> Arc<Credentials> {
        Arc::clone(&self.state.lock().current)
    }

    async fn replace(
        self: &Arc<Self>,
        used: &Arc<Credentials>,
        trigger: Trigger,
    ) -> Result<Option<Arc<Credentials>>> {
        let mut done: Option<Refreshed> = None;
        loop {
            let latest = self.latest();
            if !Arc::ptr_eq(&latest, used) {
                return Ok(Some(latest));
            }
            // A refresh that we joined may have been a lighter one than we need.
            if let Some(done) = done.filter(|done| done.trigger >= trigger) {
                return done.problem.map_or(Ok(None), Err);
            }
            done = Some(self.refresh.join(Arc::clone(self).run_refresh(trigger)).await);
        }
    }

    async fn run_refresh(self: Arc<Self>, trigger: Trigger) -> Refreshed {
        let mut state = self.state.lock().clone();
        let mut problem = None;

        // Off the async threads: a home directory can be on a slow network.
        let mut files = state.files.clone();
        let reread = tokio::task::spawn_blocking(move || {
            files.reread(trigger != Trigger::Routine);
            files
        });
        if let Ok(files) = reread.await {
            let (old, new) = (&state.files.profile.user, &files.profile.user);
            // Our own save of a rotated refresh token is no new login.
            let rotated = state.issued.as_ref().and_then(|issued| issued.refresh_token.clone());
            let as_saved = old.oidc.clone().map(|oidc| Oidc { refresh_token: rotated, ..oidc });
            let is_other_login = new.oidc != old.oidc && new.oidc != as_saved;
            if old.exec != new.exec || is_other_login || !files.needs_issuer() {
                state.issued = None;
            }
            state.files = files;
        }

        let refused = trigger == Trigger::Refusal;
        if refused || state.issued.as_ref().is_none_or(Issued::is_due) {
            let spent = if refused { state.current.authorization.as_ref() } else { None };
            match issue(&state.files, state.issued.as_ref(), spent, &self.environment).await {
                Ok(issued) => state.issued = issued,
                Err(error) => problem = Some(error),
            }
        }
        if problem.is_none() {
            match combine(&state.files, state.issued.as_ref(), Some(&state.current)) {
                Ok(current) => state.current = current,
                Err(error) => problem = Some(error),
            }
        }
        if let (Some(problem), false) = (&problem, refused) {
            tracing::warn!("keeping the last good credentials: {problem}");
        }
        state.next_check = Instant::now() + RECHECK;
        *self.state.lock() = state;
        Refreshed { trigger, problem }
    }
}

impl Issued {
    fn is_due(&self) -> bool {
        self.renew_at.is_some_and(|at| SystemTime::now() >= at)
    }
}

fn renewal_time(expiry: SystemTime, now: SystemTime) -> SystemTime {
    match expiry.duration_since(now) {
        Ok(lifetime) => expiry - EXPIRY_MARGIN.min(lifetime / 2),
        Err(_) => now + SKEWED_LIFETIME,
    }
}

async fn issue(
    files: &Files,
    last: Option<&Issued>,
    refused: Option<&HeaderValue>,
    environment: &Environment,
) -> Result<Option<Issued>> {
    let user = &files.profile.user;
    let issued = match (&user.exec, &user.oidc) {
        _ if !files.needs_issuer() => return Ok(None),
        (Some(plugin), _) => {
            let plugin = super::config::kuberc::permit(plugin, environment)?;
            Box::pin(exec::run(&plugin, &files.profile)).await
        }
        (None, Some(provider)) => Box::pin(oidc::token(provider, last, refused, environment)).await,
        (None, None) => return Ok(None),
    };
    issued.map(Some).map_err(|error| error.context(&user.origin))
}

/// Keeps whatever has not changed, so that connections stay in use.
fn combine(
    files: &Files,
    issued: Option<&Issued>,
    last: Option<&Arc<Credentials>>,
) -> Result<Arc<Credentials>> {
    let authorization = files.authorization.clone().or_else(|| issued?.authorization.clone());
    let identity = files.identity.clone().or_else(|| issued?.identity.clone());
    let settings = Settings { trust: files.trust.clone(), identity };
    let tls = match last.filter(|last| last.tls.settings == settings) {
        Some(last) if last.authorization == authorization => return Ok(Arc::clone(last)),
        Some(last) => Arc::clone(&last.tls),
        None => Arc::new(Tls::new(settings)?),
    };
    Ok(Arc::new(Credentials { authorization, tls }))
}

fn unavailable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Credentials, message)
}

fn bearer_authorization(token: &str) -> Result<HeaderValue> {
    if token.trim().is_empty() {
        return Err(unavailable("the token is empty"));
    }
    let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))
        .map_err(|_| unavailable("the token holds a line break or another control character"))?;
    value.set_sensitive(true);
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fresh_credential_is_never_due_at_once() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        for (expiry, renewal) in [(1900, 1890), (1004, 1002), (400, 1060)] {
            assert_eq!(renewal_time(at(expiry), at(1000)), at(renewal));
        }
    }
}
