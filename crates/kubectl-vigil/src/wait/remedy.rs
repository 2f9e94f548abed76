//! What the user can do about a wait that did not pass.

use kube_vigil::{
    Error, ErrorKind,
    wait::{Entry, Hindrance, Progress, Standing},
};

use super::WaitArgs;
use crate::exit::{self, Failure};

pub fn failure(error: Error, progress: Option<&Progress>, args: &WaitArgs) -> Failure {
    let mut entries = progress.into_iter().flat_map(|progress| &progress.entries);
    let (failure, remedy) = match error.kind() {
        ErrorKind::Timeout => {
            (Failure::new(exit::TIMEOUT, error), entries.find_map(|it| remedy(it, args)))
        }
        ErrorKind::WaitFailed => (
            error.into(),
            entries
                .next()
                .filter(|it| it.standing == Standing::Stuck)
                .and_then(|it| remedy(it, args)),
        ),
        _ => (error.into(), None),
    };
    if let Some(remedy) = remedy { failure.remedy(remedy) } else { failure }
}

fn remedy(entry: &Entry, args: &WaitArgs) -> Option<String> {
    let Entry { api_version, kind, name, .. } = entry;
    let has_files = !args.files.is_empty();
    let rule = |test: &str| {
        format!(
            "give --rules a file with: [{{apiVersion: {api_version}, kind: {kind}, current: \"{test}\"}}]"
        )
    };
    let remedy = match entry.hindrance? {
        Hindrance::OldStatus => {
            "no controller has seen the latest spec; --ignore-generation counts the old status"
                .into()
        }
        Hindrance::OtherRevision => "apply the file first, or give --any-revision".into(),
        Hindrance::UnknownKind => "install its CRD".into(),
        Hindrance::Missing if has_files => "apply the file first, and check the namespace".into(),
        Hindrance::NoStatus => {
            format!("check its operator; if the kind gets no status, {}", rule("true"))
        }
        Hindrance::UnknownStatus => {
            format!("to say what ready means, {}", rule("status.FIELD == 'VALUE'"))
        }
        _ if entry.standing == Standing::Stuck => {
            "if that may pass by itself, raise --stuck-after, or set it to 0".into()
        }
        _ => return None,
    };
    let skip = has_files.then(|| format!("; --skip {kind}/{name} leaves the object out"));
    Some(remedy + &skip.unwrap_or_default())
}
