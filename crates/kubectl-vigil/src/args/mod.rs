//! Arguments that the subcommands share.

mod connection;
pub mod duration;
pub mod flag;
mod lookup;
mod target;

pub use connection::ConnectionArgs;
use kube_vigil::{ApiKind, Client, Query};
pub use lookup::tell_of_retries;
pub use target::{KindsLookup, SeveralNamespaces, Target, TargetArgs, none_of};

/// The type of objects whose kind is named at run time.
pub type Untyped = serde_json::Value;

/// The objects of a kind in the client's namespace, if the kind has namespaces.
pub fn in_default_namespace(client: &Client, kind: ApiKind) -> Query<Untyped> {
    if kind.is_namespaced() {
        client.dynamic(kind).in_namespace(client.default_namespace())
    } else {
        client.dynamic(kind)
    }
}
