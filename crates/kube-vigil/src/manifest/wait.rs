//! A wait for the objects of files, with one watch for each kind and namespace.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use futures_util::future::BoxFuture;
use kube_vigil_proto::Settings;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::{Manifest, is_hook, text};
use crate::{
    ApiKind, Client, Error, ErrorKind, Object, Result,
    engine::{Search, Wanted},
    error::invalid,
    wait::{
        Entry, Hindrance, IntoCondition, Progress, Standing, Subject, Wait,
        condition::split,
        judge::{Expected, Names},
        limits::Limits,
        ready,
        revision::Revision,
        run,
    },
};

const SKIP: &str = "kube-vigil/skip";

/// What a [`Wait`] of [`Client::wait_for`] has of its files.
pub struct WaitFiles {
    client: Client,
    /// By `apiVersion` and `kind`.
    objects: BTreeMap<(String, String), Vec<Filed>>,
    /// The namespace, kind and name of each object that an autoscaler in the files scales.
    autoscaled: HashSet<(Option<String>, String, String)>,
    namespace: Option<String>,
    takes_any_revision: bool,
    max_staleness: Option<Duration>,
    give_up_after: Option<Duration>,
}

struct Filed {
    namespace: Option<String>,
    name: String,
    expected: Expected,
}

impl Client {
    /// Waits until the objects of these files are [`ready`], each as the very revision in its file.
    ///
    /// It leaves out objects with the annotation `kube-vigil/skip: "true"`, and Helm's hooks other
    /// than those of an install or an upgrade. Those count only while they exist.
    ///
    /// ```no_run
    /// # use kube_vigil::{DurationExt, Manifest};
    /// # async fn example(k8s: kube_vigil::Client) -> kube_vigil::Result<()> {
    /// let release = Manifest::read("deploy/")?;
    /// k8s.wait_for(&release)
    ///     .skip("Ingress")
    ///     .on_progress(|progress| {
    ///         for entry in &progress.entries {
    ///             println!("{}: {:?} {}", entry.name, entry.standing, entry.why());
    ///         }
    ///     })
    ///     .timeout(10.minutes())
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn wait_for(&self, manifests: &[Manifest]) -> Wait<Value, WaitFiles> {
        let (mut objects, mut autoscaled) = (BTreeMap::<_, Vec<_>>::new(), HashSet::new());
        for manifest in manifests {
            let (object, name) = (manifest.peek(), manifest.name().to_owned());
            let namespace = manifest.namespace().map(str::to_owned);
            if let Some(target) = object["spec"].get("scaleTargetRef") {
                // KEDA's autoscaler may leave the kind out.
                let kind = target["kind"].as_str().unwrap_or("Deployment").to_owned();
                autoscaled.insert((namespace.clone(), kind, text(&target["name"]).to_owned()));
            }
            if name.is_empty() || is_left_out(&object) {
                continue;
            }
            let expected = Expected {
                is_optional: is_hook(&object),
                is_cleaned_up: object["spec"]["ttlSecondsAfterFinished"].is_number(),
                revision: Some(Revision { json: manifest.to_json(), is_autoscaled: false }),
            };
            let kind = (manifest.api_version().into(), manifest.kind().into());
            objects.entry(kind).or_default().push(Filed { namespace, name, expected });
        }
        let files = WaitFiles {
            client: self.clone(),
            objects,
            autoscaled,
            namespace: None,
            takes_any_revision: false,
            max_staleness: None,
            give_up_after: None,
        };
        Wait::new(Vec::new(), files, ready())
    }
}

fn is_left_out(object: &Value) -> bool {
    let annotations = &object["metadata"]["annotations"];
    let rolls_out = |hooks: &str| hooks.contains("-install") || hooks.contains("-upgrade");
    annotations[SKIP] == "true" || !annotations["helm.sh/hook"].as_str().is_none_or(rolls_out)
}

impl Wait<Value, WaitFiles> {
    /// The namespace of the objects that name none. The default is the client's.
    pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.source.namespace = Some(namespace.into());
        self
    }

    /// Leaves out the objects of a `KIND`, or one as `KIND/NAME`. Case does not matter for the
    /// kind, which may have its group, as in `gateway.networking.istio.io`.
    pub fn skip(mut self, objects: &str) -> Self {
        let (kind, name) = split(objects, '/');
        let (kind, group) = split(kind, '.');
        let mut skipped = 0;
        self.source.objects.retain(|(api_version, its_kind), filed| {
            let is_of_group = group.is_none_or(|group| group == crate::kind::group_of(api_version));
            if kind.eq_ignore_ascii_case(its_kind) && is_of_group {
                skipped +=
                    filed.extract_if(.., |it| name.is_none_or(|name| name == it.name)).count();
            }
            !filed.is_empty()
        });
        if skipped == 0 {
            tracing::warn!("there is no {objects} to skip; write the kind as the files do");
        }
        self
    }

    /// Judges the live objects even where they differ from the files.
    pub fn any_revision(mut self) -> Self {
        self.source.takes_any_revision = true;
        self
    }

    /// Waits for this in place of [`ready`]. Only `ready` asks for the revision in the files.
    pub fn until(mut self, condition: impl IntoCondition<Value>) -> Self {
        self.goal.all_of[0] = condition.into_condition();
        self
    }

    /// As [`Query::max_staleness`](crate::Query::max_staleness), for each of the watches.
    pub fn max_staleness(mut self, limit: Duration) -> Self {
        self.source.max_staleness = Some(limit);
        self
    }

    /// As [`Query::give_up_after`](crate::Query::give_up_after), for each of the watches and for
    /// looking up their kinds.
    pub fn give_up_after(mut self, limit: Duration) -> Self {
        self.source.give_up_after = Some(limit);
        self
    }

    async fn run(mut self) -> Result<Vec<Object<Value>>> {
        let started = *self.started.get_or_insert_with(Instant::now);
        let objects = std::mem::take(&mut self.source.objects);
        if objects.is_empty() {
            return Err(invalid("there is nothing to wait for: every object is left out"));
        }
        for ((api_version, kind), filed) in objects {
            let kind = self.look_up(api_version, kind, &filed[0], started).await?;
            self.add_subjects(&kind, filed);
        }
        run::run(self).await
    }

    fn add_subjects(&mut self, kind: &ApiKind, filed: Vec<Filed>) {
        let WaitFiles { client, autoscaled, namespace, max_staleness, give_up_after, .. } =
            &self.source;
        let minds_revision = self.goal.is_readiness() && !self.source.takes_any_revision;
        let default = namespace.as_deref().unwrap_or(client.default_namespace());
        let mut by_namespace = BTreeMap::<Option<String>, Names>::new();
        for Filed { namespace, name, mut expected } in filed {
            match &mut expected.revision {
                Some(revision) if minds_revision => {
                    let key = (namespace.clone(), kind.kind().into(), name.clone());
                    revision.is_autoscaled = autoscaled.contains(&key);
                }
                _ => expected.revision = None,
            }
            let namespace = kind.is_namespaced().then(|| namespace.unwrap_or(default.into()));
            by_namespace.entry(namespace).or_default().insert(name, expected);
        }
        for (namespace, names) in by_namespace {
            let mut query = client.dynamic(kind.clone());
            if let Some(namespace) = namespace {
                query = query.in_namespace(namespace);
            }
            // The server then sends no other object, and a role for that name alone is enough.
            if names.len() == 1
                && let Some(name) = names.keys().next()
            {
                query = query.named(name);
            }
            if let Some(limit) = max_staleness {
                query = query.max_staleness(*limit);
            }
            if let Some(limit) = give_up_after {
                query = query.give_up_after(*limit);
            }
            self.subjects.push(Subject { spec: query.watch_spec(), names });
        }
    }

    /// Waits for a kind whose CRD may yet be installed, as for an object that may yet be applied.
    async fn look_up(
        &mut self,
        api_version: String,
        kind: String,
        first: &Filed,
        started: Instant,
    ) -> Result<ApiKind> {
        let is_single_check = self.timeout == Some(Duration::ZERO);
        let settings = Settings {
            give_up_after: self.source.give_up_after,
            retry_limit: is_single_check.then_some(0),
            awaits_kind: !is_single_check && !self.goal.is_deletion(),
            ..Settings::default()
        };
        let namespace = first.namespace.as_deref();
        let mut entry = Entry::new(&api_version, &kind, namespace, &first.name, Standing::Missing);
        entry.hindrance = Some(Hindrance::UnknownKind);
        let about = format!("{} {:?}", kind.escape_debug(), first.name);
        let mut search =
            Search::new(self.source.client.clone(), Wanted::Type { api_version, kind }, settings);
        let limits = Limits::new(self.stuck_after, self.timeout);
        let neglect = if self.goal.is_readiness() { limits.neglect } else { None };
        let limit = self.timeout.filter(|limit| !limit.is_zero()).unwrap_or(Duration::MAX);
        let (mut unknown_since, mut reported) = (None, None);
        let searching = search.run(|error| {
            let mut entries = Vec::new();
            if error.kind() == ErrorKind::UnknownKind {
                let waited = unknown_since.get_or_insert_with(Instant::now).elapsed();
                if let Some(limit) = neglect.filter(|limit| waited >= *limit) {
                    return Err(error.context(format_args!("no CRD has come for {limit:?}")));
                }
                entries.push(Entry { reason: error.to_string(), ..entry.clone() });
            } else {
                unknown_since = None;
            }
            let progress = Progress::of_lookup(error.to_string(), entries);
            if let Some(report) = &mut self.on_progress
                && reported.as_ref() != Some(&progress)
            {
                report(reported.insert(progress));
            }
            Ok(())
        });
        match timeout(limit.saturating_sub(started.elapsed()), searching).await {
            Ok(found) => Ok(found.map_err(|error| error.context(&about))?.remove(0)),
            Err(_) => {
                let message = format!("timed out after {limit:?}: {about}: {}", search.cause());
                Err(Error::new(ErrorKind::Timeout, message))
            }
        }
    }
}

impl IntoFuture for Wait<Value, WaitFiles> {
    type Output = Result<Vec<Object<Value>>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}
