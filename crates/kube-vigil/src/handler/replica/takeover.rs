//! Joins what a new leader inherits with what its checkpoint holds.

use std::collections::{HashMap, HashSet};

use kube_vigil_proto::Identity;

use super::{
    annotation::Annotation,
    history::Inheritance,
    standby::{Legacy, Standby},
};
use crate::{
    Error, ErrorKind, Result,
    checkpoint::{Record, Saved},
    engine::Verb,
    handler::{
        backlog::{RecordKey, key},
        progress::without_version,
        session::{Prepared, Takeover},
    },
};

/// Readies one watch for the term that follows the one in `inherited`. It gives the error to end
/// with, if deletions may be missing.
pub(super) async fn prepare(
    watch: &mut Prepared,
    standby: &Standby,
    inherited: &Annotation,
    term: &str,
    changes_only: bool,
) -> Result<Option<Error>> {
    let saved = watch.saved.get_or_insert_default();
    let written_by = saved.header.as_ref().and_then(|header| header.progress.term.as_ref());
    let (mut takeover, mut doubts) = (Takeover::default(), Vec::new());
    if written_by != Some(&inherited.term) {
        let (mut inheritance, mut anew, mut departed) =
            (Inheritance::default(), HashSet::new(), Vec::new());
        for mut legacy in standby.inherit(inherited).await? {
            if legacy.is_held_back {
                presume_existing(&saved.records, &mut legacy);
            }
            if legacy.has_left {
                spare_a_second_deletion(&mut legacy.inheritance);
                departed.push(legacy.namespace.clone());
            }
            anew.extend(legacy.anew);
            inheritance.extend(legacy.inheritance);
            doubts.extend(legacy.doubt);
        }
        takeover = Takeover { departed, ..join(saved, inheritance, &anew, changes_only) };
    }
    watch.takeover = Some(Takeover { term: term.into(), ..takeover });
    let resource = standby.monitor.subject().0;
    let what = format!("the handler may have missed deletions of {resource} since the last leader");
    let message = || format!("{what}: {:.2000}", doubts.join("; "));
    Ok((!doubts.is_empty()).then(|| Error::new(ErrorKind::HistoryLost, message())))
}

/// Each object of a namespace that has left gets a deletion from the term's own watch.
fn spare_a_second_deletion(Inheritance { deletions, objects }: &mut Inheritance) {
    let deleted: HashSet<_> = deletions.iter().map(Identity::uid).collect();
    objects.retain(|(id, _)| !deleted.contains(id.uid()));
}

/// What the checkpoint has of a namespace that we cannot see is left for the term's own list to settle.
fn presume_existing(records: &[Record], legacy: &mut Legacy) {
    let Inheritance { deletions, objects } = &mut legacy.inheritance;
    let deleted: HashSet<_> = deletions.iter().map(|id| id.uid()).collect();
    let saved = records.iter().map(|record| &record.identity);
    let saved =
        saved.filter(|id| id.namespace() == legacy.namespace && !deleted.contains(id.uid()));
    let saved: HashMap<_, _> = saved.map(|id| (key(id), id)).collect();
    objects.retain(|(id, _)| !saved.contains_key(&key(id)));
    objects.extend(saved.into_values().map(|id| (id.clone(), None)));
}

/// Leaves in `saved` one record for each object that exists, which the term's first list is
/// compared with.
fn join(
    saved: &mut Saved,
    Inheritance { deletions, objects }: Inheritance,
    anew: &HashSet<RecordKey>,
    changes_only: bool,
) -> Takeover {
    // A checkpoint that has been used says what this replica's handler knows. Without one, the
    // handler gets every object, unless it wants only what the last leader left.
    let goes_by_the_lease = changes_only && saved.header.is_none();
    if let Some(header) = &mut saved.header {
        // Another replica has led since, and a replay would undo its work.
        header.progress.ahead = true;
    }
    let existing: HashSet<&str> = objects.iter().map(|(id, _)| id.uid()).collect();
    let (own, gone): (Vec<_>, Vec<_>) =
        saved.records.drain(..).partition(|it| existing.contains(it.identity.uid()));
    let own: HashMap<_, _> = own.into_iter().map(|it| (key(&it.identity), it)).collect();
    let occupied: HashSet<_> = gone.iter().map(|it| key(&it.identity)).collect();

    let mut takeover = Takeover::default();
    let mut uids = HashSet::new();
    let deleted = gone.into_iter().map(|record| record.identity).chain(deletions);
    takeover.deletions = deleted.filter(|id| uids.insert(id.uid().to_owned())).collect();
    let vacated: HashSet<_> = takeover.deletions.iter().map(key).collect();

    for (identity, verb) in objects {
        let key = key(&identity);
        // A deletion may be a repeat, and the handler must then hear again what has the name now.
        let record = match (own.get(&key), verb) {
            _ if vacated.contains(&key) || anew.contains(&key) => {
                Record { identity, pending: true }
            }
            (Some(own), _) => own.clone(),
            (None, None) if goes_by_the_lease => Record { identity, pending: false },
            (None, Some(Verb::Modified)) if goes_by_the_lease => {
                Record { identity: without_version(&identity), pending: false }
            }
            (None, _) => Record { identity, pending: true },
        };
        if vacated.contains(&key) {
            takeover.successors.push(record.clone());
        }
        if own.get(&key) != Some(&record) && !occupied.contains(&key) {
            takeover.seeds.push(record.clone());
        }
        saved.records.push(record);
    }
    takeover
}
