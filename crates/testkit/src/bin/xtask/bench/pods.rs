//! Makes up pods that differ as real ones do: by workload, and by many random ids.

use fastrand::Rng;
use serde_json::{Value, json};
use std::sync::Arc;

const WORDS: &str = "account alert archive audit auth basket billing cache catalog checkout \
    config consent coupon courier data delivery device email event export feed fraud gateway geo \
    graph identity image index ingest inventory invoice ledger login loyalty media metric notify \
    offer order partner payment policy price profile queue quota rating refund report review risk \
    route schedule search session shipping stock stream tax tenant ticket token trace upload wallet";
const SETTINGS: &str = "URL HOST PORT TIMEOUT_MS POOL_SIZE ENABLED TOPIC BUCKET REGION KEY_ID";
const SIDECARS: &str = "envoy log-shipper sql-proxy otel-agent oauth-proxy config-reloader";
/// Those of generated names.
const NAME_LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

pub struct Pod {
    pub name: String,
    /// What all pods of its workload share.
    pub template: Arc<Value>,
    seed: u64,
}

/// Most workloads have a few replicas, and some have hundreds.
pub fn generate(count: usize) -> Vec<Pod> {
    let rng = &mut Rng::with_seed(1);
    let mut pods = Vec::new();
    while pods.len() < count {
        let template = Arc::new(workload(rng));
        let prefix = template["metadata"]["generateName"].as_str().unwrap_or_default();
        let most = rng.choice([2, 3, 3, 5, 5, 10, 10, 20, 40, 200]).unwrap_or(1);
        for replica in 0..rng.usize(1..=most) {
            // The last two letters make the name unique.
            let unique = [replica / 27, replica % 27].map(|at| char::from(NAME_LETTERS[at]));
            let name = format!("{prefix}{}{}", letters(rng, 3), String::from_iter(unique));
            pods.push(Pod { name, template: template.clone(), seed: rng.u64(..) });
        }
    }
    pods.truncate(count);
    pods
}

impl Pod {
    pub fn manifest(&self) -> Value {
        let (volume, node, _) = self.placement();
        let mut pod = Value::clone(&self.template);
        pod["metadata"]["name"] = json!(self.name);
        let spec = &mut pod["spec"];
        spec["nodeName"] = json!(format!("ip-10-0-{}-{}.eu-west-1.internal", node.0, node.1));
        spec["volumes"][0]["name"] = json!(volume);
        for container in spec["containers"].as_array_mut().into_iter().flatten() {
            container["volumeMounts"][0]["name"] = json!(volume);
        }
        pod
    }

    /// As a kubelet reports it. Each call gives new times and container ids, as a restart does.
    pub fn status(&self) -> Value {
        let rng = &mut Rng::new();
        let (_, node, ip) = self.placement();
        let host = format!("10.0.{}.{}", node.0, node.1);
        let minute =
            format!("2026-11-{:02}T{:02}:{:02}", rng.u8(1..=30), rng.u8(0..24), rng.u8(0..60));
        let time = || format!("{minute}:{:02}Z", fastrand::u8(0..60));
        let conditions = [
            "PodReadyToStartContainers",
            "Initialized",
            "Ready",
            "ContainersReady",
            "PodScheduled",
        ]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": time()}));
        let containers = self.template["spec"]["containers"].as_array().into_iter().flatten();
        let containers = containers.map(|container| {
            let image = container["image"].as_str().unwrap_or_default();
            let digest = hex(&mut Rng::with_seed(image.bytes().fold(0, mix)), 64);
            json!({
                "name": container["name"], "image": image, "ready": true, "started": true,
                "imageID": format!("{}@sha256:{digest}", image.split(':').next().unwrap_or(image)),
                "containerID": format!("containerd://{}", hex(rng, 64)),
                "restartCount": rng.u8(0..4), "state": {"running": {"startedAt": time()}},
            })
        });
        json!({"status": {
            "phase": "Running", "conditions": conditions, "startTime": time(),
            "hostIP": host, "hostIPs": [{"ip": host}], "podIP": ip, "podIPs": [{"ip": ip}],
            "containerStatuses": containers.collect::<Vec<_>>(),
        }})
    }

    /// The name of its token volume, the end of its node's address, and its own address.
    fn placement(&self) -> (String, (u8, u8), String) {
        let rng = &mut Rng::with_seed(self.seed);
        let volume = format!("kube-api-access-{}", letters(rng, 5));
        let ip = format!("10.{}.{}.{}", rng.u8(64..72), rng.u8(..), rng.u8(1..255));
        (volume, (rng.u8(0..4), rng.u8(1..255)), ip)
    }
}

/// 4 KiB of random bytes, like a key and its certificate.
pub fn secret(number: usize) -> Value {
    const BASE64: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let data = random_text(&mut Rng::with_seed(number as u64), BASE64, 4096 / 3 * 4);
    json!({"metadata": {"name": format!("secret-{number}")}, "data": {"key": data}})
}

fn workload(rng: &mut Rng) -> Value {
    let (app, team) = (format!("{}-{}", pick(rng, WORDS), pick(rng, WORDS)), pick(rng, WORDS));
    let (hash, uid) = (letters(rng, 10), [8, 4, 4, 4, 12].map(|length| hex(rng, length)));
    let version = format!("{}.{}.{}", rng.u8(0..6), rng.u8(0..40), rng.u8(0..12));
    let mut annotations = json!({"checksum/config": hex(rng, 64)});
    for _ in 0..rng.u8(0..3) {
        annotations[format!("{team}.example.com/{}", pick(rng, WORDS))] = json!(setting(rng));
    }
    let image = format!("registry.example.com/{team}/{app}:{version}-{}", hex(rng, 7));
    let sidecar = pick(rng, SIDECARS);
    let sidecar_image = format!("registry.example.com/base/{sidecar}:1.{}", rng.u8(20..24));
    let mut containers =
        [container(rng, &app, &image, 16), container(rng, sidecar, &sidecar_image, 4)];
    let mut volumes = vec![json!({"projected": {"sources": [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
    ]}})];
    for number in 0..rng.u8(0..3) {
        let name = format!("{}-{number}", pick(rng, WORDS));
        let source = format!("{app}-{}", letters(rng, 10));
        volumes.push(match rng.u8(0..3) {
            0 => json!({"name": name, "configMap": {"name": source}}),
            1 => json!({"name": name, "secret": {"secretName": source}}),
            _ => json!({"name": name, "emptyDir": {}}),
        });
        let mounts = containers[0]["volumeMounts"].as_array_mut().into_iter();
        mounts.for_each(|all| all.push(json!({"name": name, "mountPath": format!("/etc/{name}")})));
    }
    let mut spec = json!({"containers": containers, "volumes": volumes, "serviceAccountName": app});
    if rng.bool() {
        spec["securityContext"] = json!({"runAsNonRoot": true, "runAsUser": rng.u16(1000..)});
    }
    if rng.u8(0..3) == 0 {
        spec["nodeSelector"] = json!({"example.com/pool": pick(rng, WORDS)});
    }
    json!({
        "metadata": {
            "generateName": format!("{app}-{hash}-"), "annotations": annotations,
            "labels": {
                "app.kubernetes.io/name": app, "app.kubernetes.io/version": version,
                "team": team, "pod-template-hash": hash,
            },
            "ownerReferences": [{
                "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-{hash}"),
                "uid": uid.join("-"), "controller": true, "blockOwnerDeletion": true,
            }],
        },
        "spec": spec,
    })
}

fn container(rng: &mut Rng, name: &str, image: &str, most_variables: u8) -> Value {
    let variables = (0..rng.u8(1..=most_variables)).map(|_| {
        let name = format!("{}_{}", pick(rng, WORDS).to_uppercase(), pick(rng, SETTINGS));
        let variable = if rng.u8(0..6) == 0 {
            let source = json!({"name": pick(rng, WORDS), "key": pick(rng, WORDS)});
            json!({"name": name, "valueFrom": {"secretKeyRef": source}})
        } else {
            json!({"name": name, "value": setting(rng)})
        };
        (name, variable)
    });
    let variables: std::collections::BTreeMap<_, _> = variables.collect();
    let (port, memory) = (rng.u16(3000..10_000), rng.u16(1..32) * 64);
    let mut container = json!({
        "name": name, "image": image, "env": Vec::from_iter(variables.into_values()),
        "ports": [{"containerPort": port}],
        "resources": {
            "requests": {"cpu": format!("{}m", rng.u16(1..40) * 25), "memory": format!("{memory}Mi")},
            "limits": {"memory": format!("{}Mi", 2 * memory)},
        },
        "volumeMounts": [{"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true}],
    });
    for probe in ["readinessProbe", "livenessProbe"] {
        if rng.u8(0..5) < 2 {
            let path = pick(rng, "/healthz /ready /live /status /actuator/health");
            container[probe] =
                json!({"httpGet": {"path": path, "port": port}, "periodSeconds": rng.u8(2..30)});
        }
    }
    if rng.bool() {
        container["args"] = json!([format!("--{}={}", pick(rng, WORDS), setting(rng))]);
    }
    container
}

fn setting(rng: &mut Rng) -> String {
    match rng.u8(0..5) {
        0 => format!("https://{}.{}.svc:{}", pick(rng, WORDS), pick(rng, WORDS), rng.u16(80..9999)),
        1 => hex(rng, 24),
        2 => rng.u16(..).to_string(),
        3 => rng.bool().to_string(),
        _ => format!("{}-{}", pick(rng, WORDS), pick(rng, WORDS)),
    }
}

fn pick(rng: &mut Rng, words: &'static str) -> &'static str {
    rng.choice(Vec::from_iter(words.split(' '))).unwrap_or_default()
}

fn hex(rng: &mut Rng, length: usize) -> String {
    random_text(rng, b"0123456789abcdef", length)
}

fn letters(rng: &mut Rng, length: usize) -> String {
    random_text(rng, NAME_LETTERS, length)
}

fn random_text(rng: &mut Rng, alphabet: &[u8], length: usize) -> String {
    (0..length).map(|_| char::from(alphabet[rng.usize(..alphabet.len())])).collect()
}

fn mix(hash: u64, byte: u8) -> u64 {
    hash.wrapping_mul(31).wrapping_add(byte.into())
}
