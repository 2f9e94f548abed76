//! The credentials that the kubeconfig holds or points to.

use http::HeaderValue;

use super::{bearer_authorization, unavailable};
use crate::{
    ErrorKind, Result,
    connect::{
        basic_auth::basic_authorization,
        config::{Loader, Material, Profile, User, decode_text},
        tls::{Identity, Trust},
    },
};

/// The last good reading of each.
#[derive(Clone)]
pub(super) struct Files {
    loader: Option<Loader>,
    pub(super) profile: Profile,
    pub(super) authorization: Option<HeaderValue>,
    pub(super) identity: Option<Identity>,
    pub(super) trust: Trust,
    /// Already logged.
    complaints: Vec<String>,
}

impl Files {
    pub(super) fn read(profile: Profile, loader: Option<Loader>) -> Result<Self> {
        Ok(Self {
            trust: trust(&profile)?,
            authorization: authorization(&profile.user)?,
            identity: identity(&profile.user)?,
            loader,
            profile,
            complaints: Vec::new(),
        })
    }

    /// As for kubectl, a credential that is given outright keeps a plugin from running.
    pub(super) fn needs_issuer(&self) -> bool {
        self.authorization.is_none()
            && (self.identity.is_none() || self.profile.user.exec.is_none())
    }

    /// Each part that cannot be read, perhaps because it is half written, stays as it was.
    pub(super) fn reread(&mut self, thorough: bool) {
        let mut complaints = Vec::new();
        match self.loader.as_mut().and_then(|loader| loader.reload(thorough)) {
            Some(Ok(profile)) if profile.server != self.profile.server => {
                complaints.push(format!(
                    "{} now names another server; restart to use it",
                    profile.cluster.origin
                ));
            }
            // The client keeps its headers, and with these credentials they would name a third user.
            Some(Ok(profile)) if profile.headers != self.profile.headers => {
                complaints.push(format!(
                    "{} now impersonates differently; restart to use it",
                    profile.user.origin
                ));
            }
            Some(Ok(profile)) if self.is_cut_short(&profile) => {
                complaints
                    .push(format!("{} has lost its credentials or its CA", profile.cluster.origin));
            }
            Some(Ok(profile)) => self.profile = profile,
            Some(Err(error)) => complaints.push(error.to_string()),
            None => {}
        }
        let Profile { user, cluster, .. } = &self.profile;
        let outcomes = [
            (!is_pipe(&cluster.authority)).then(|| trust(&self.profile).map(|it| self.trust = it)),
            (!is_pipe(&user.token_file.clone().map(Material::File)))
                .then(|| authorization(user).map(|it| self.authorization = it)),
            (!is_pipe(&user.certificate) && !is_pipe(&user.key))
                .then(|| identity(user).map(|it| self.identity = it)),
        ];
        complaints
            .extend(outcomes.into_iter().filter_map(|outcome| Some(outcome?.err()?.to_string())));
        for complaint in complaints.iter().filter(|it| !self.complaints.contains(it)) {
            tracing::warn!("keeping the last good credentials: {complaint}");
        }
        self.complaints = complaints;
    }

    /// A kubeconfig that is being written can be valid YAML, and yet lack its end.
    fn is_cut_short(&self, new: &Profile) -> bool {
        let has_trust =
            |profile: &Profile| profile.cluster.authority.is_some() || profile.cluster.insecure;
        (self.profile.user.has_credentials() && !new.user.has_credentials())
            || (has_trust(&self.profile) && !has_trust(new))
    }
}

/// A pipe can be read only once.
fn is_pipe(material: &Option<Material>) -> bool {
    matches!(material, Some(Material::File(path)) if path.metadata().is_ok_and(|about| !about.is_file()))
}

fn trust(Profile { server, cluster, .. }: &Profile) -> Result<Trust> {
    let (Some(authority), true) = (&cluster.authority, server.is_tls()) else {
        return match &cluster.extra_authorities {
            _ if cluster.insecure => Ok(Trust::Anyone),
            Some(pem) => Ok(Trust::from_pem(pem.as_bytes())?.with_the_system()),
            None => Ok(Trust::System),
        };
    };
    let field = match authority {
        Material::Inline(_) => "certificate-authority-data",
        Material::File(_) => "certificate-authority",
    };
    let trust = authority.read().and_then(|pem| Trust::from_pem(&pem));
    trust.map_err(|error| error.context(format!("{}: {field}", cluster.origin)))
}

fn authorization(user: &User) -> Result<Option<HeaderValue>> {
    let from_file = user.token_file.as_ref().map(|path| {
        let bytes =
            std::fs::read(path).map_err(|cause| unavailable(cause.to_string()).with_source(&cause));
        let token = bytes.and_then(|bytes| bearer_authorization(&decode_text(&bytes)));
        token.map_err(|error| error.context(format!("tokenFile {}", path.display())))
    });
    // The file wins, because it is the one that gets renewed.
    let bearer = match (from_file, &user.token) {
        (Some(Err(_)) | None, Some(token)) => Some(bearer_authorization(token)),
        (from_file, _) => from_file,
    };
    let basic = user.login.as_ref().map(|(name, password)| basic_authorization(name, password));
    Ok(bearer.transpose().map_err(|error| error.context(&user.origin))?.or(basic))
}

fn identity(user: &User) -> Result<Option<Identity>> {
    let Some(certificate) = &user.certificate else { return Ok(None) };
    let read = || {
        let key = user
            .key
            .as_ref()
            .ok_or_else(|| unavailable("it has a client-certificate but no client-key"))?;
        Identity::from_pem(
            &certificate.read().map_err(|error| error.context("client-certificate"))?,
            &key.read().map_err(|error| error.context("client-key"))?,
        )
    };
    read().map(Some).map_err(|error| error.with_kind(ErrorKind::Credentials).context(&user.origin))
}
