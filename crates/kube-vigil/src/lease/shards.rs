//! Spreads a fixed number of shards evenly over the live replicas.
//!
//! Each shard has a Lease, and each replica a Lease that only shows that it is alive. In every
//! round a replica lists them all, works out its own share, and takes or gives back shards to match.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
};

use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use super::{
    Leadership, Term,
    api::Access,
    election::shared_lock,
    lock::Lock,
    record::{Observation, Record},
};
use crate::{
    Error, ObjectKey, Result,
    clock::{Instant, sleep_until},
    engine::fnv1a,
    error::invalid,
    selection::labels::{self, LabelSelector, Test},
};

/// Each shard costs the server a write every two seconds.
const MOST_SHARDS: usize = 256;
const GROUP_LABEL: &str = "kube-vigil-shards";
const COUNT_ANNOTATION: &str = "kube-vigil-shard-count";

/// Replicas of different releases must agree on this, so it never changes.
pub(crate) fn shard_of(key: &ObjectKey, count: usize) -> usize {
    let hash = fnv1a(&format!("{}/{}", key.namespace().unwrap_or_default(), key.name()));
    // FNV leaves names that differ at the end close together, so its bits are mixed once more.
    let mixed = (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((u128::from(mixed) * count as u128) >> 64) as usize
}

/// The label that finds a group's Leases, and the annotation that says how it divides the keys.
pub(super) fn marks(name: &str, count: usize) -> Result<Vec<(&'static str, &'static str, String)>> {
    if !(1..=MOST_SHARDS).contains(&count) {
        return Err(invalid(format!("there can be 1 to {MOST_SHARDS} shards, not {count}")));
    }
    LabelSelector::default().add(GROUP_LABEL, Test::In(labels::set([name])))?;
    Ok(vec![
        ("labels", GROUP_LABEL, name.into()),
        ("annotations", COUNT_ANNOTATION, count.to_string()),
    ])
}

pub(super) fn member_name(leadership: &Leadership) -> String {
    let random_part = leadership.api.identity.rsplit('_').next().unwrap_or_default();
    format!("{}-member-{random_part}", leadership.name)
}

struct Replica<'a> {
    leadership: &'a Leadership,
    membership: Lock,
    shards: Vec<Arc<Mutex<Lock>>>,
    /// Every Lease of the group, by name.
    group: HashMap<String, Observation>,
    /// The shards that we serve. Cancelling a token gives the shard back.
    serving: BTreeMap<usize, CancellationToken>,
    tasks: JoinSet<()>,
    is_outvoted: bool,
}

pub(super) async fn compete(leadership: &Leadership) -> Result<Infallible> {
    let Leadership { api, name, views, terms, .. } = leadership;
    let count = terms.borrow().len();
    let mut replica = Replica {
        leadership,
        membership: Lock::new(api.clone(), member_name(leadership)),
        shards: (0..count)
            .map(|shard| shared_lock(api.clone(), format!("{name}-shard-{shard}")))
            .collect(),
        group: HashMap::new(),
        serving: BTreeMap::new(),
        tasks: JoinSet::new(),
        is_outvoted: false,
    };
    loop {
        // While a view is stale the membership lapses, so the others take over our share.
        views.current().await?;
        let next_round =
            Instant::now() + api.timing.renewal().mul_f64(0.75 + 0.25 * fastrand::f64());
        if let Err((access, error)) = replica.round().await {
            api.tolerate(access, error)?;
        }
        let expiries = replica.group.values().filter_map(|observation| observation.taken_until);
        sleep_until(expiries.filter(|at| *at > Instant::now()).fold(next_round, Instant::min))
            .await;
    }
}

impl Replica<'_> {
    async fn round(&mut self) -> Result<(), (Access, Error)> {
        let Leadership { api, name, .. } = self.leadership;
        let listed = api.list(&format!("{GROUP_LABEL}={name}")).await;
        self.see(listed.map_err(|error| (Access::Read, error))?);
        // A newcomer takes nothing before it has been listed, so it has seen all older members.
        let share = if self.membership.observation.record.is_some() { self.share() } else { 0 };
        self.membership.take().await.map_err(|error| (Access::Write, error))?;

        while self.tasks.try_join_next().is_some() {}
        self.serving.retain(|_, recall| !recall.is_cancelled());
        while self.serving.len() > share
            && let Some((_, recall)) = self.serving.pop_last()
        {
            recall.cancel();
        }
        // In a random order, replicas seldom reach for the same shard.
        let mut shards: Vec<_> = self.shards.iter().cloned().enumerate().collect();
        fastrand::shuffle(&mut shards);
        for (shard, lock) in shards {
            if self.serving.len() < share
                && let Ok(lock) = lock.try_lock_owned()
            {
                self.take(shard, lock).await?;
            }
        }
        self.delete_a_leftover().await;
        Ok(())
    }

    async fn take(
        &mut self,
        shard: usize,
        mut lock: OwnedMutexGuard<Lock>,
    ) -> Result<(), (Access, Error)> {
        // A Lease that someone else has made lacks our label.
        if !self.group.contains_key(&lock.name) {
            lock.look().await.map_err(|error| (Access::Read, error))?;
        }
        if let Some(sent_at) = lock.take().await.map_err(|error| (Access::Write, error))? {
            let term = Term::begin(lock, sent_at, self.leadership.views.clone());
            let recall = CancellationToken::new();
            self.tasks.spawn(self.leadership.serve(shard, term, recall.clone()));
            self.serving.insert(shard, recall);
        }
        Ok(())
    }

    /// Nobody ever takes over the Lease of a member that has gone, or of a shard from when there were
    /// more. It is deleted, since each newcomer would take it for a live one until it had expired anew.
    async fn delete_a_leftover(&self) {
        let Leadership { api, name: group, .. } = self.leadership;
        let is_surplus = |name: &str| {
            let number = name.strip_prefix(&format!("{group}-shard-")).map(str::parse::<usize>);
            !self.is_outvoted && matches!(number, Some(Ok(number)) if number >= self.shards.len())
        };
        let has_expired =
            |it: &&Observation| it.taken_until.is_some_and(|until| until <= Instant::now());
        let mut expired =
            self.group.values().filter(has_expired).filter_map(|it| it.record.as_ref());
        if let Some(record) = expired.find(|it| self.is_member(it) || is_surplus(it.text("name"))) {
            api.delete(record.text("name"), Some(record.text("resourceVersion"))).await;
        }
    }

    fn see(&mut self, listed: Vec<Record>) {
        let listed: HashMap<String, Record> =
            listed.into_iter().map(|it| (it.text("name").into(), it)).collect();
        self.membership.see(listed.get(&self.membership.name).cloned());
        // The Lease of a shard that we hold is its term's business.
        for mut lock in self.shards.iter().filter_map(|lock| lock.try_lock().ok()) {
            if let Some(record) = listed.get(&lock.name) {
                lock.see(Some(record.clone()));
            }
        }
        self.group.retain(|name, _| listed.contains_key(name));
        let identity = &self.leadership.api.identity;
        for (name, record) in listed {
            self.group.entry(name).or_default().see(Some(record), identity, Instant::now());
        }
    }

    fn is_member(&self, record: &Record) -> bool {
        record.text("name").starts_with(&format!("{}-member-", self.leadership.name))
    }

    /// How many shards we should serve.
    fn share(&mut self) -> usize {
        let (identity, count) = (&*self.leadership.api.identity, self.shards.len());
        let held = self.group.values().filter_map(|observation| {
            let record = observation.record.as_ref()?;
            (record.holder()? == identity || !observation.is_free(Instant::now())).then_some(record)
        });
        let (members, shards): (Vec<_>, Vec<_>) = held.partition(|record| self.is_member(record));

        // With two counts, one key is in two shards. So only the count of the oldest member is in
        // force, and only once no shard of another count is held.
        let ours = count.to_string();
        let agrees =
            |record: &&Record| record.0["metadata"]["annotations"][COUNT_ANNOTATION] == ours;
        let oldest =
            members.iter().min_by_key(|it| (it.text("creationTimestamp"), it.text("name")));
        let is_outvoted = !oldest.is_none_or(agrees) || !shards.iter().all(agrees);
        let load =
            |member: &Record| shards.iter().filter(|it| it.holder() == member.holder()).count();
        let loads =
            members.iter().copied().filter(agrees).filter_map(|it| Some((it.holder()?, load(it))));
        let share = if is_outvoted { 0 } else { even_share(count, loads.collect(), identity) };

        if is_outvoted && !self.is_outvoted {
            let name = &self.leadership.name;
            tracing::warn!(
                "other replicas divide {name} into another number of shards than {count}, so this one waits for them to leave"
            );
        }
        self.is_outvoted = is_outvoted;
        share
    }
}

/// The shards that do not divide evenly go to those who hold the most, so that none moves in vain.
fn even_share(count: usize, mut loads: Vec<(&str, usize)>, identity: &str) -> usize {
    loads.sort_by_key(|&(member, load)| (Reverse(load), member));
    let rank = loads.iter().position(|(member, _)| *member == identity);
    rank.map_or(0, |rank| count / loads.len() + usize::from(rank < count % loads.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_even_and_add_up() {
        let loads = vec![("a", 0), ("b", 8), ("c", 8)];
        assert_eq!(["a", "b", "c", "d"].map(|it| even_share(16, loads.clone(), it)), [5, 6, 5, 0]);
        let loads = vec![("a", 0), ("b", 0), ("c", 1)];
        assert_eq!(["a", "b", "c"].map(|it| even_share(2, loads.clone(), it)), [1, 0, 1]);
    }

    #[test]
    fn the_hash_is_fixed() {
        let keys = [
            ObjectKey::new("default", "web"),
            ObjectKey::new("ci", "job-1"),
            ObjectKey::cluster_scoped("node"),
        ];
        assert_eq!(keys.map(|key| shard_of(&key, 256)), [26, 46, 28]);
    }

    #[test]
    fn numbered_names_spread_evenly() {
        for count in [3, 16] {
            let mut sizes = vec![0; count];
            (0..count * 1000).for_each(|n| {
                sizes[shard_of(&ObjectKey::new("web", &format!("site-{n}")), count)] += 1
            });
            assert!(sizes.iter().all(|size| (900..1100).contains(size)), "{sizes:?}");
        }
    }
}
