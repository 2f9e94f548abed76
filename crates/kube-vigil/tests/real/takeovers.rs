//! A handler in several namespaces misses nothing when another replica takes over.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube_vigil::{
    Client, DurationExt, ErrorKind, Handling, NamespaceSet, Verb, lease::LeaseSettings,
};
use parking_lot::Mutex;
use testkit::{Relay, User, eventually, soon};

use crate::stage::Stage;

struct Tenants {
    /// The first holds the Lease.
    stages: Vec<Stage<'static>>,
    user: User,
}

#[derive(Clone, Copy, Default)]
struct Manner<'a> {
    is_broken: bool,
    /// It fails at each event but the deletion of `easy`.
    is_stuck: bool,
    is_fixed: bool,
    checkpoint: Option<&'a std::path::Path>,
}

struct Replica {
    handling: Handling,
    link: Relay,
    set: NamespaceSet,
    heard: Arc<Mutex<BTreeSet<String>>>,
}

impl Tenants {
    /// Each has a ConfigMap of that name, and all but one named `refused` may be read.
    async fn new(names: &[&str]) -> Self {
        let (mut stages, user) = (Vec::new(), Stage::shared().await.plane.user());
        for name in names {
            let stage = Stage::shared().await;
            stage.create(name).await;
            if *name != "refused" {
                stage.admin.grant(&user, &stage.namespace, "configmaps", &["list", "watch"]).await;
            }
            stages.push(stage);
        }
        let Stage { admin, namespace, .. } = &stages[0];
        admin.grant(&user, namespace, "leases.coordination.k8s.io", &["*"]).await;
        Self { stages, user }
    }

    fn names(&self, indexes: &[usize]) -> Vec<&String> {
        indexes.iter().map(|index| &self.stages[*index].namespace).collect()
    }

    /// It wants only changes, and with `is_broken` fails at each deletion but that of `easy`.
    async fn replica(&self, namespaces: &[usize], is_broken: bool) -> Replica {
        self.replica_with(namespaces, Manner { is_broken, ..Manner::default() }).await
    }

    async fn replica_with(&self, namespaces: &[usize], manner: Manner<'_>) -> Replica {
        let Manner { is_broken, is_stuck, is_fixed, checkpoint } = manner;
        let Stage { plane, namespace, .. } = &self.stages[0];
        let (link, set) = (Relay::start(plane.addr()), NamespaceSet::new());
        set.replace(self.names(namespaces)).unwrap();
        let kubeconfig = plane.kubeconfig_as(link.addr(), &self.user);
        let k8s = Client::builder().kubeconfig(kubeconfig).build().await.unwrap();
        let heard = Arc::<Mutex<BTreeSet<_>>>::default();
        let log = heard.clone();
        let all = k8s.kind::<ConfigMap>();
        let query = if is_fixed {
            all.across_namespaces(self.names(namespaces))
        } else {
            all.across_namespace_set(&set)
        };
        let mut handler = query.watch_with(move |event| {
            let change = event.verb().zip(event.id());
            log.lock().extend(change.map(|(verb, id)| format!("{} {}", verb.as_str(), id.name())));
            let is_easy = event.id().is_some_and(|id| id.name() == "easy");
            let is_deletion = matches!(event.verb(), Some(Verb::Deleted { .. }));
            let fails = (is_stuck || is_broken && is_deletion) && !(is_easy && is_deletion);
            std::future::ready(if fails { Err("broken") } else { Ok(()) })
        });
        if let Some(file) = checkpoint {
            handler = handler.checkpoint_file(file);
        }
        let lease = LeaseSettings::named("lead").in_namespace(namespace).duration(8.seconds());
        let handling = handler.changes_only().leader_elect(lease).start().await.unwrap();
        Replica { handling, link, set, heard }
    }

    async fn until_marked(&self, index: usize, is_marked: bool) {
        let Stage { admin, namespace, .. } = &self.stages[0];
        let lease = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/lead");
        eventually("the Lease's marks to change", async || {
            let annotations = admin.get(&lease).await["metadata"]["annotations"].to_string();
            annotations.contains(&self.stages[index].namespace) == is_marked
        })
        .await;
    }
}

impl Replica {
    async fn leads(self) -> Self {
        let mut roles = self.handling.roles().filter(|it| std::future::ready(it.is_leader()));
        soon("the Lease", roles.next()).await.unwrap();
        self
    }

    async fn hears(&self, events: &[&str]) {
        let has_all = async || events.iter().all(|it| self.heard.lock().contains(*it));
        eventually(&format!("{events:?}"), has_all).await;
    }
}

#[tokio::test]
async fn after_a_crash_the_standby_gets_what_was_undone_and_who_joined_and_left() {
    let tenants = Tenants::new(&["stays", "leaves", "joins", "refused", "quiet"]).await;
    let stays = &tenants.stages[0];
    let leader = tenants.replica(&[0, 1, 3, 4], true).await.leads().await;
    let standby = tenants.replica(&[0, 1, 3, 4], false).await;
    soon("the standby", standby.handling.monitor().until(|it| it.objects == 3)).await.unwrap();
    stays.create("failing").await;
    leader.hears(&["ADDED failing"]).await;
    stays.delete("failing").await;
    leader.hears(&["DELETED failing"]).await;

    leader.link.block();
    stays.delete("stays").await;
    standby.set.replace(tenants.names(&[0, 2, 3, 4])).unwrap();
    let owed = ["ADDED joins", "DELETED failing", "DELETED leaves", "DELETED stays"];
    standby.hears(&owed).await;
    tenants.until_marked(2, true).await;
    tenants.until_marked(1, false).await;
    standby.handling.shutdown().await.unwrap();
    assert_eq!(Vec::from_iter(standby.heard.lock().clone()), owed);
}

#[tokio::test]
async fn a_replica_that_was_not_watching_replays_a_namespace_that_joined_just_before_the_crash() {
    let tenants = Tenants::new(&["first", "late"]).await;
    let leader = tenants.replica(&[0], false).await.leads().await;
    tenants.stages[0].touch("first").await;
    leader.hears(&["MODIFIED first"]).await;
    leader.set.insert(&tenants.stages[1].namespace).unwrap();
    leader.hears(&["ADDED late"]).await;
    leader.link.block();
    tenants.stages[1].delete("late").await;

    let next = tenants.replica(&[0, 1], false).await;
    next.hears(&["DELETED late"]).await;
    next.handling.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_namespace_that_joined_just_before_the_crash_and_left_unseen_loses_no_deletion() {
    let tenants = Tenants::new(&["first", "late"]).await;
    let leader = tenants.replica(&[0], false).await.leads().await;
    until_it_handles(&leader, &tenants.stages[0], "first").await;
    leader.set.insert(&tenants.stages[1].namespace).unwrap();
    leader.hears(&["ADDED late"]).await;
    leader.link.block();

    let next = tenants.replica(&[0], false).await;
    next.hears(&["DELETED late"]).await;
    next.handling.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_namespace_that_left_unseen_or_is_refused_is_named_and_holds_up_no_other() {
    for is_refused in [false, true] {
        let tenants = Tenants::new(&["stays", "lost"]).await;
        let (stays, lost) = (&tenants.stages[0], &tenants.stages[1]);
        let leader = tenants.replica(&[0, 1], false).await.leads().await;
        tenants.until_marked(1, true).await;
        leader.handling.shutdown().await.unwrap();
        stays.delete("stays").await;
        lost.admin.grant(&tenants.user, &lost.namespace, "configmaps", &[]).await;

        let next = tenants.replica(if is_refused { &[0, 1] } else { &[0] }, false).await;
        next.hears(&["DELETED stays"]).await;
        let error = next.handling.shutdown().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::HistoryLost);
        assert!(error.to_string().contains(&lost.namespace), "{error}");
    }
}

#[tokio::test]
async fn the_saved_objects_of_a_refused_namespace_are_not_taken_for_deleted() {
    let tenants = Tenants::new(&["open", "lives"]).await;
    let (open, shut) = (&tenants.stages[0], &tenants.stages[1]);
    let file = open.plane.scratch().fresh("state");
    for checkpoint in [Some(&*file), None] {
        let manner = Manner { checkpoint, ..Manner::default() };
        let leader = tenants.replica_with(&[0, 1], manner).await.leads().await;
        until_it_handles(&leader, shut, "lives").await;
        leader.handling.shutdown().await.unwrap();
    }
    shut.admin.grant(&tenants.user, &shut.namespace, "configmaps", &[]).await;
    let manner = Manner { checkpoint: Some(&file), ..Manner::default() };
    let again = tenants.replica_with(&[0, 1], manner).await;
    until_it_handles(&again, open, "open").await;
    let heard = again.heard.clone();
    assert_eq!(again.handling.shutdown().await.unwrap_err().kind(), ErrorKind::HistoryLost);
    assert_eq!(Vec::from_iter(heard.lock().clone()), ["MODIFIED open"]);
}

/// A first leader skips what has changed before it has begun.
async fn until_it_handles(replica: &Replica, stage: &Stage<'_>, name: &str) {
    eventually("a call", async || {
        stage.touch(name).await;
        replica.heard.lock().contains(&format!("MODIFIED {name}"))
    })
    .await;
}

#[tokio::test]
async fn a_namespace_that_came_and_went_or_left_unseen_loses_no_deletion() {
    let tenants = Tenants::new(&["stays", "brief", "leaves"]).await;
    let leader = tenants.replica(&[0, 2], true).await.leads().await;
    until_it_handles(&leader, &tenants.stages[2], "leaves").await;
    leader.set.insert(&tenants.stages[1].namespace).unwrap();
    leader.hears(&["ADDED brief"]).await;
    leader.set.remove(&tenants.stages[1].namespace);
    leader.hears(&["DELETED brief"]).await;
    leader.handling.shutdown().await.unwrap();

    let next = tenants.replica(&[0], false).await;
    next.hears(&["DELETED brief", "DELETED leaves"]).await;
    next.handling.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_list_of_namespaces_that_is_rolled_back_loses_no_deletion() {
    let tenants = Tenants::new(&["stays", "gone", "other"]).await;
    let manner = Manner { is_fixed: true, ..Manner::default() };
    for namespaces in [[0, 1], [0, 2]] {
        let leader = tenants.replica_with(&namespaces, manner).await.leads().await;
        until_it_handles(&leader, &tenants.stages[0], "stays").await;
        leader.handling.shutdown().await.unwrap();
    }
    tenants.stages[1].delete("gone").await;
    tenants.replica_with(&[0, 1], manner).await.hears(&["DELETED gone"]).await;
}

#[tokio::test]
async fn a_standby_does_not_vouch_for_a_namespace_that_it_cannot_watch() {
    let tenants = Tenants::new(&["open", "refused"]).await;
    let _leader = tenants.replica(&[0, 1], false).await.leads().await;
    let standby = tenants.replica(&[0, 1], false).await;
    standby.handling.drain();
    let error = soon("the end", standby.handling.ended()).await.unwrap_err();
    assert!(error.to_string().contains(&tenants.stages[1].namespace), "{error}");
}

#[tokio::test]
async fn a_namespace_that_left_and_is_back_for_the_next_leader_is_added_again() {
    for crashes in [false, true] {
        let tenants = Tenants::new(&["stays", "easy"]).await;
        let back = &tenants.stages[1];
        back.create("hard").await;
        let leader = tenants.replica(&[0, 1], true).await.leads().await;
        until_it_handles(&leader, &tenants.stages[0], "stays").await;
        tenants.until_marked(1, true).await;
        leader.set.remove(&back.namespace);
        leader.hears(&["DELETED easy", "DELETED hard"]).await;
        if crashes {
            leader.link.block();
        } else {
            leader.handling.shutdown().await.unwrap();
        }

        let next = tenants.replica(&[0, 1], false).await;
        next.hears(&["DELETED hard", "ADDED hard", "ADDED easy"]).await;
        next.handling.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_checkpoint_does_not_vouch_for_a_namespace_that_has_left_under_another_leader() {
    let tenants = Tenants::new(&["stays", "back"]).await;
    let file = tenants.stages[0].plane.scratch().fresh("state");
    let manner = Manner { checkpoint: Some(&file), ..Manner::default() };
    let first = tenants.replica_with(&[0, 1], manner).await.leads().await;
    until_it_handles(&first, &tenants.stages[1], "back").await;
    first.handling.shutdown().await.unwrap();
    let other = tenants.replica(&[0], false).await;
    other.hears(&["DELETED back"]).await;
    tenants.until_marked(1, false).await;
    other.handling.shutdown().await.unwrap();

    tenants.replica_with(&[0, 1], manner).await.hears(&["ADDED back"]).await;
}

#[tokio::test]
async fn what_a_namespace_gets_after_it_has_left_is_not_taken_for_deleted() {
    let tenants = Tenants::new(&["stays", "hard"]).await;
    let left = &tenants.stages[1];
    let leader = tenants.replica(&[0, 1], true).await.leads().await;
    until_it_handles(&leader, left, "hard").await;
    leader.set.remove(&left.namespace);
    leader.hears(&["DELETED hard"]).await;
    left.create("never-seen").await;
    leader.handling.shutdown().await.unwrap();

    let next = tenants.replica(&[0], false).await;
    next.hears(&["DELETED hard"]).await;
    tenants.until_marked(1, false).await;
    next.handling.shutdown().await.unwrap();
    assert_eq!(Vec::from_iter(next.heard.lock().clone()), ["DELETED hard"]);
}

#[tokio::test]
async fn a_checkpoint_does_not_vouch_for_what_another_leader_has_failed_to_add_again() {
    let tenants = Tenants::new(&["stays", "easy"]).await;
    let (file, back) = (tenants.stages[0].plane.scratch().fresh("state"), &tenants.stages[1]);
    let manner = Manner { checkpoint: Some(&file), ..Manner::default() };
    let first = tenants.replica_with(&[0, 1], manner).await.leads().await;
    until_it_handles(&first, back, "easy").await;
    first.handling.shutdown().await.unwrap();
    let other = tenants.replica_with(&[0], Manner { is_stuck: true, ..Manner::default() }).await;
    other.hears(&["DELETED easy"]).await;
    other.set.insert(&back.namespace).unwrap();
    other.hears(&["ADDED easy"]).await;
    other.handling.shutdown().await.unwrap();

    tenants.replica_with(&[0, 1], manner).await.hears(&["ADDED easy"]).await;
}

#[tokio::test]
async fn an_inherited_deletion_does_not_make_a_namespace_that_stays_begin_anew() {
    let tenants = Tenants::new(&["open", "quiet"]).await;
    let (open, shut) = (&tenants.stages[0], &tenants.stages[1]);
    shut.create("hard").await;
    let first = tenants.replica(&[0, 1], true).await.leads().await;
    until_it_handles(&first, open, "open").await;
    shut.delete("hard").await;
    first.hears(&["DELETED hard"]).await;
    first.handling.shutdown().await.unwrap();
    // A leader that cannot list the namespace leaves its mark as it has found it.
    shut.admin.grant(&tenants.user, &shut.namespace, "configmaps", &[]).await;
    let second = tenants.replica(&[0, 1], true).await;
    second.hears(&["DELETED hard"]).await;
    assert_eq!(second.handling.shutdown().await.unwrap_err().kind(), ErrorKind::HistoryLost);
    shut.admin.grant(&tenants.user, &shut.namespace, "configmaps", &["list", "watch"]).await;

    let third = tenants.replica(&[0, 1], false).await;
    third.hears(&["DELETED hard"]).await;
    third.handling.drain();
    soon("the end", third.handling.ended()).await.unwrap();
    assert!(!third.heard.lock().contains("ADDED quiet"));
}
