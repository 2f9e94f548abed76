//! What `wait` shows while it runs, and prints at its end.

use std::{convert::Infallible, time::Duration};

use anstyle::AnsiColor;
use kube_vigil::{
    Object,
    wait::{Entry, Hindrance, Progress, Standing},
};
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use super::{Type, args::WaitArgs};
use crate::{
    args::Untyped,
    exit::{self, Failure},
    output::{self, Format},
    terminal,
};

/// In a log, a quick wait says nothing, and a long one no more than a line now and then.
const FIRST_LOG_LINE: Duration = Duration::from_secs(2);
const BETWEEN_LOG_LINES: Duration = Duration::from_secs(10);

pub async fn show_progress(
    mut latest: watch::Receiver<Option<Progress>>,
    met_word: &str,
) -> Infallible {
    let is_live = terminal::is_smart_terminal(&std::io::stderr());
    if !is_live {
        sleep(FIRST_LOG_LINE).await;
    }
    while latest.changed().await.is_ok() {
        let Some(progress) = latest.borrow_and_update().clone() else { continue };
        if is_live {
            show_lines(&progress, met_word);
        } else {
            let lacks_kind =
                progress.entries.iter().any(|it| it.hindrance == Some(Hindrance::UnknownKind));
            terminal::say(format_args!(
                "waiting{}: {progress}",
                if lacks_kind { " for a CRD" } else { "" }
            ));
            sleep(BETWEEN_LOG_LINES).await;
        }
    }
    std::future::pending().await
}

/// A line for each object, and below it one for the cause that holds it up.
fn show_lines(progress: &Progress, met_word: &str) {
    let Progress { trouble, entries, met, unmet, missing, .. } = progress;
    if entries.is_empty() {
        return terminal::progress(format_args!("waiting: {progress}"));
    }
    let spans_namespaces = {
        let mut namespaces = entries.iter().filter_map(|entry| entry.namespace.as_ref());
        namespaces.next().is_some_and(|first| namespaces.any(|other| other != first))
    };
    let name = |entry: &Entry| {
        let name = format!("{}/{}", entry.kind.to_lowercase(), entry.name);
        match &entry.namespace {
            Some(namespace) if spans_namespaces => format!("{name} -n {namespace}"),
            _ => name,
        }
    };
    let width = entries.iter().map(|entry| name(entry).chars().count()).max().unwrap_or(0);
    let mut lines = Vec::new();
    for entry in entries {
        lines.push(match entry.standing {
            Standing::Met => (AnsiColor::Green, format!("{:width$}  {met_word}", name(entry))),
            _ => (AnsiColor::Yellow, format!("{:width$}  {}", name(entry), entry.reason)),
        });
        lines.extend(entry.causes.first().map(|cause| (AnsiColor::Red, format!("  {cause}"))));
    }
    let count = format!("{met} of {} {met_word}", met + unmet + missing);
    let trouble = trouble.as_ref().map(|trouble| format!("{trouble}; ")).unwrap_or_default();
    terminal::progress_with_lines(format_args!("waiting: {trouble}{count}"), &lines);
}

/// As kubectl does: `job.batch/build condition met`.
pub fn success(met: &[Object<Untyped>], args: &WaitArgs) -> Result<Vec<u8>, Failure> {
    let mut out = Vec::new();
    for object in met {
        let Type { api_version, kind } = object.view()?;
        let group = api_version.split_once('/').map(|(group, _)| format!(".{group}"));
        let name =
            format!("{}{}/{}", kind.to_lowercase(), group.unwrap_or_default(), object.name());
        let line = |text: &str| format!("{}\n", terminal::escape(text)).into_bytes();
        out.extend(match (&args.output, object.namespace()) {
            (Some(format @ (Format::Json | Format::Yaml)), _) => {
                output::object(&object.json(), matches!(format, Format::Yaml))
            }
            (Some(Format::JsonPath(template)), _) => {
                output::render(template, &object.view()?).into()
            }
            (Some(_), _) => line(&name),
            (None, Some(place)) if args.targets.all_namespaces => {
                line(&format!("{name} condition met in {place}"))
            }
            (None, _) => line(&format!("{name} condition met")),
        });
    }
    Ok(out)
}

/// For `-o json` and `yaml`, when the wait has failed or timed out. Its kind tells it from an object.
pub fn failure(failure: &Failure, progress: Option<&Progress>, args: &WaitArgs) -> Vec<u8> {
    let Some(format @ (Format::Json | Format::Yaml)) = &args.output else { return Vec::new() };
    let entries = progress.map_or(&[][..], |progress| &progress.entries);
    let reason = match failure.code() {
        exit::TIMEOUT => "Timeout",
        exit::WAIT_FAILED if entries.iter().any(|entry| entry.standing == Standing::Stuck) => {
            "Stuck"
        }
        exit::WAIT_FAILED => "Failed",
        _ => return Vec::new(),
    };
    let report = json!({"kind": "WaitFailure", "reason": reason, "message": failure.cause(), "objects": entries});
    output::object(report.to_string().as_bytes(), matches!(format, Format::Yaml))
}
