//! Open sessions share a client, and so their probes, as long as they would find the same cluster.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use kube_vigil::Client;
use parking_lot::Mutex;

use crate::options::Options;

type Connecting = BoxFuture<'static, kube_vigil::Result<Client>>;

static OPEN: Mutex<BTreeMap<Key, WeakShared<Connecting>>> = Mutex::new(BTreeMap::new());

/// All that decides which cluster is found.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    settings: (String, Option<String>, String),
    variables: BTreeMap<String, String>,
    directory: Option<PathBuf>,
    kubeconfigs: Vec<Option<Vec<u8>>>,
}

/// Later calls share the client for as long as the future that this gives is kept.
pub(crate) fn connect(
    options: &Options,
    variables: &BTreeMap<String, String>,
) -> Shared<Connecting> {
    let Options { kubeconfig, kubeconfig_text, context, .. } = options;
    let key = Key {
        settings: (kubeconfig.clone(), kubeconfig_text.clone(), context.clone()),
        variables: variables.clone(),
        directory: env::current_dir().ok(),
        kubeconfigs: kubeconfigs(options, variables).iter().map(|file| read(file)).collect(),
    };
    let mut open = OPEN.lock();
    open.retain(|_, client| client.upgrade().is_some());
    if let Some(client) = open.get(&key).and_then(WeakShared::upgrade) {
        return client;
    }
    let mut builder = Client::builder().kubeconfig(kubeconfig).context(context);
    if let Some(text) = kubeconfig_text {
        builder = builder.kubeconfig_text(text);
    }
    let client = builder.environment(variables.clone()).build().boxed().shared();
    open.extend(client.downgrade().map(|client| (key, client)));
    client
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
