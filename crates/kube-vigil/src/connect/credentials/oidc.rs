//! The kubeconfig's `oidc` provider: an ID token, renewed with a refresh token.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{HeaderValue, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;

use super::{EXPIRY_MARGIN, Issued, bearer_authorization, renewal_time, unavailable};
use crate::{
    ErrorKind, Result,
    connect::{
        basic_auth::basic_authorization,
        body::RequestBody,
        config::{Environment, Oidc},
        dial::Dialer,
        endpoint::Endpoint,
        pool::Pool,
        tls::{Settings, Tls, Trust},
        tunnel::Proxy,
    },
};

const DEADLINE: Duration = Duration::from_secs(30);
const ANSWER_LIMIT: usize = 1 << 20;

pub(super) async fn token(
    provider: &Oidc,
    last: Option<&Issued>,
    refused: Option<&HeaderValue>,
    environment: &Environment,
) -> Result<Issued> {
    let refresh_token =
        last.and_then(|last| last.refresh_token.clone()).or(provider.refresh_token.clone());
    if let Some(token) = &provider.id_token {
        let is_current = expiry(token).is_some_and(|at| at > SystemTime::now() + EXPIRY_MARGIN);
        let saved = issued(token, refresh_token.clone())?;
        let is_spent = refused == saved.authorization.as_ref();
        if (is_current && !is_spent) || refresh_token.is_none() {
            return Ok(saved);
        }
    }
    let old = refresh_token.ok_or_else(|| {
        unavailable("the oidc provider has no id-token and no refresh-token; log in again")
    })?;
    let answer = tokio::time::timeout(DEADLINE, redeem(provider, &old, environment))
        .await
        .unwrap_or_else(|_| Err(unavailable(format!("the issuer gave no answer in {DEADLINE:?}"))))
        .map_err(|error| {
            error.with_kind(ErrorKind::Credentials).context("cannot renew the OIDC token")
        })?;
    let token = answer["id_token"].as_str().ok_or_else(|| {
        unavailable(
            "the OIDC issuer renewed without an id_token; log in again with the openid scope",
        )
    })?;
    let new = answer["refresh_token"].as_str().filter(|new| !new.is_empty()).unwrap_or(&old);

    // Many issuers accept a refresh token once, so not saving the new one would log kubectl out.
    if let Err(cause) =
        save(&provider.file, [(&provider.id_token, token), (&provider.refresh_token, new)])
    {
        tracing::warn!(
            "cannot save the renewed OIDC tokens in {}: {cause}",
            provider.file.display()
        );
    }
    issued(token, Some(new.to_owned()))
}

fn issued(token: &str, refresh_token: Option<String>) -> Result<Issued> {
    Ok(Issued {
        authorization: Some(bearer_authorization(token)?),
        identity: None,
        refresh_token,
        renew_at: expiry(token).map(|expiry| renewal_time(expiry, SystemTime::now())),
    })
}

fn expiry(token: &str) -> Option<SystemTime> {
    let claims =
        BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
}

async fn redeem(provider: &Oidc, refresh_token: &str, environment: &Environment) -> Result<Value> {
    let issuer =
        provider.issuer.as_deref().ok_or_else(|| unavailable("idp-issuer-url is not set"))?;
    let trust = provider.authority.as_ref().map(|it| Trust::from_pem(&it.read()?)).transpose();
    let trust =
        trust.map_err(|error| error.context("idp-certificate-authority"))?.unwrap_or_default();
    let tls = Arc::new(Tls::new(Settings { trust, identity: None })?);

    let discovery = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
    let (status, about) = fetch(Request::get(discovery), String::new(), &tls, environment).await?;
    let url = about["token_endpoint"].as_str().ok_or_else(|| {
        unavailable(format!("the issuer's discovery ({status}) names no token_endpoint"))
    })?;
    if issuer.starts_with("https:") && !url.starts_with("https:") {
        return Err(unavailable("the issuer's token_endpoint is not https"));
    }

    // Issuers want the client's secret either in a header or in the form, and do not say which.
    let mut refusal = String::new();
    for in_header in [true, false].into_iter().skip(usize::from(provider.client_secret.is_none())) {
        let mut request =
            Request::post(url).header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut form = vec![("grant_type", "refresh_token"), ("refresh_token", refresh_token)];
        let secret = provider.client_secret.as_deref();
        if in_header {
            let escape =
                |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
            let login = basic_authorization(
                &escape(&provider.client_id),
                &escape(secret.unwrap_or_default()),
            );
            request = request.header(header::AUTHORIZATION, login);
        } else {
            form.push(("client_id", &provider.client_id));
            form.extend(secret.map(|secret| ("client_secret", secret)));
        }
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let (status, answer) = fetch(request, form, &tls, environment).await?;
        if status.is_success() {
            return Ok(answer);
        }
        // Only the code: some issuers quote the token in their description.
        let is_code = |code: &&str| {
            code.len() < 40 && code.bytes().all(|it| it.is_ascii_lowercase() || it == b'_')
        };
        refusal = format!(
            "{status} ({})",
            answer["error"].as_str().filter(is_code).unwrap_or("no reason given")
        );
    }
    Err(unavailable(format!("the issuer answered {refusal}; log in again")))
}

async fn fetch(
    request: http::request::Builder,
    body: String,
    tls: &Arc<Tls>,
    environment: &Environment,
) -> Result<(StatusCode, Value)> {
    let request = request.header(header::ACCEPT, "application/json").body(());
    let (head, ()) =
        request.map_err(|_| unavailable("the issuer's address is not a URL"))?.into_parts();
    let server = Endpoint::parse(&head.uri.to_string(), "https")?;
    let proxy = Proxy::choose(&server, None, environment)?;
    let pool = Pool::new(Dialer::new(server, None, proxy)?, true, None);
    let (head, body) = pool.send(head, RequestBody::Whole(body.into()), tls).await?.into_parts();
    let body = Limited::new(body, ANSWER_LIMIT).collect().await;
    let body =
        body.map_err(|cause| unavailable(format!("cannot read the issuer's answer: {cause}")))?;
    Ok((head.status, serde_json::from_slice(&body.to_bytes()).unwrap_or_default()))
}

/// Swaps the tokens in the text, so that the file keeps its comments and layout.
fn save(file: &Path, changes: [(&Option<String>, &str); 2]) -> io::Result<()> {
    if file.as_os_str().is_empty() {
        return Ok(());
    }
    // kubectl takes this lock too. Here it also becomes the new file.
    let lock = file.with_added_extension("lock");
    let mut options = fs::OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut draft = options.write(true).create_new(true).open(&lock)?;
    let mut write = || {
        let target = file.canonicalize()?;
        let mut text = fs::read_to_string(&target)?;
        for (old, new) in changes {
            let Some(old) = old.as_deref().filter(|old| *old != new) else { continue };
            let is_plain =
                new.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._~+/=".contains(&it));
            // Several users can share a login, but a short token could also match other text.
            let matches = text.matches(old).count();
            if !is_plain || matches == 0 || (matches > 1 && old.len() < 20) {
                return Err(io::Error::other("the old token cannot be replaced safely"));
            }
            text = text.replace(old, new);
        }
        draft.write_all(text.as_bytes())?;
        draft.set_permissions(target.metadata()?.permissions())?;
        draft.sync_all()?;
        fs::rename(&lock, target)
    };
    write().inspect_err(|_| drop(fs::remove_file(&lock)))
}
