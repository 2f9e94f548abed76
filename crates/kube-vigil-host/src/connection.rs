//! Open sessions share a client, and so their probes, as long as they would find the same cluster.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use kube_vigil::Client;
use parking_lot::Mutex;

use crate::{Host, options::Options};

type Connecting = Shared<BoxFuture<'static, kube_vigil::Result<Client>>>;

static OPEN: Mutex<BTreeMap<Key, Weak<Connection>>> = Mutex::new(BTreeMap::new());

/// All that decides which cluster is found.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// A forked child cannot use its parent's connections.
    process: u32,
    settings: (String, Option<String>, String),
    variables: BTreeMap<String, String>,
    directory: Option<PathBuf>,
    kubeconfigs: Vec<Option<Vec<u8>>>,
}

pub(crate) struct Connection {
    client: Connecting,
    kubeconfig_text: Arc<Mutex<String>>,
}

impl Connection {
    /// Later calls get the same one for as long as it is kept.
    pub(crate) fn share(options: &Options, host: &Host) -> Arc<Self> {
        let Options { kubeconfig, kubeconfig_text, context, .. } = options;
        let files = kubeconfigs(options, &host.variables);
        let key = Key {
            process: std::process::id(),
            settings: (kubeconfig.clone(), kubeconfig_text.clone(), context.clone()),
            variables: host.variables.clone(),
            directory: env::current_dir().ok(),
            kubeconfigs: files.iter().map(|file| read(file)).collect(),
        };
        let mut open = OPEN.lock();
        open.retain(|_, connection| connection.strong_count() > 0);
        let connection = open.get(&key).and_then(Weak::upgrade);
        let connection = connection.unwrap_or_else(|| Self::new(options, host).into());
        open.insert(key, Arc::downgrade(&connection));
        connection
    }

    fn new(options: &Options, host: &Host) -> Self {
        let mut builder = Client::builder()
            .kubeconfig(&options.kubeconfig)
            .context(&options.context)
            .environment(host.variables.clone())
            .extra_authorities(&host.extra_authorities);
        let kubeconfig_text =
            Arc::new(Mutex::new(options.kubeconfig_text.clone().unwrap_or_default()));
        if options.kubeconfig_text.is_some() {
            let text = kubeconfig_text.clone();
            builder = builder.kubeconfig_text(move || text.lock().clone());
        }
        Self { client: builder.build().boxed().shared(), kubeconfig_text }
    }

    pub(crate) fn client(&self) -> Connecting {
        self.client.clone()
    }

    pub(crate) fn renew(&self, kubeconfig_text: String) {
        let old = std::mem::replace(&mut *self.kubeconfig_text.lock(), kubeconfig_text.clone());
        // It may now be another user's than its key says.
        if old != kubeconfig_text {
            OPEN.lock().retain(|_, open| !std::ptr::eq(open.as_ptr(), self));
        }
    }
}

/// A closed cache holds the client until the host language collects it, which may be never.
impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(Ok(client)) = self.client.peek() {
            client.release_connections();
        }
    }
}

fn kubeconfigs(options: &Options, variables: &BTreeMap<String, String>) -> Vec<PathBuf> {
    match variables.get("KUBECONFIG") {
        _ if options.kubeconfig_text.is_some() => Vec::new(),
        _ if !options.kubeconfig.is_empty() => vec![options.kubeconfig.clone().into()],
        Some(list) if !list.is_empty() => env::split_paths(list).collect(),
        _ => {
            let homes = ["HOME", "USERPROFILE"].into_iter().filter_map(|it| variables.get(it));
            homes.map(|home| Path::new(home).join(".kube").join("config")).collect()
        }
    }
}

/// A pipe can be read only once, so that is left to the client, which also reports any fault.
fn read(file: &Path) -> Option<Vec<u8>> {
    if file.is_file() { fs::read(file).ok() } else { None }
}
