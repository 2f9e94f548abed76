// A namespace of the test's own, and a link to the server that can break. KUBECONFIG names the server.
import { execFile } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { CoreV1Api, KubeConfig } from "@kubernetes/client-node";

const KUBECONFIG = process.env.KUBECONFIG;

function load() {
  const config = new KubeConfig();
  config.loadFromFile(KUBECONFIG);
  return config;
}

export const admin = load();
export const api = admin.makeApiClient(CoreV1Api);

/** Holds the event loop. */
export function block(milliseconds) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, milliseconds);
}

/** Runs a module's text in a process of its own, and gives its exit code and its output. */
export function run(script, env) {
  const options = { env: { ...process.env, KUBECONFIG, NODE_TEST_CONTEXT: undefined, ...env } };
  return new Promise((resolve) => {
    execFile(process.execPath, ["--input-type=module", "-e", script], options, (error, stdout, stderr) => {
      resolve({ code: error?.code ?? 0, stdout, stderr });
    });
  });
}

export async function until(holds) {
  while (!(await holds())) await sleep(20);
}

export function summarize(type, object) {
  return object ? `${type} ${object.metadata.name}` : type;
}

export async function stage(test, { token } = {}) {
  const created = await api.createNamespace({ body: { metadata: { generateName: "node-" } } });
  const namespace = created.metadata.name;
  const config = load();
  const link = await startLink(new URL(config.clusters[0].server).port);
  config.clusters[0].server = `https://127.0.0.1:${link.port}`;
  config.contexts[0].namespace = namespace;
  if (token) config.users[0].token = token;
  const directory = mkdtempSync(join(tmpdir(), "kube-vigil-"));
  const kubeconfig = join(directory, "kubeconfig");
  writeFileSync(kubeconfig, config.exportConfig());
  test.after(() => {
    link.close();
    rmSync(directory, { recursive: true });
  });
  const body = (name, value, labels) => ({ metadata: { name, labels }, data: { value } });
  return {
    namespace,
    config,
    kubeconfig,
    link,
    path: `/api/v1/namespaces/${namespace}/configmaps`,
    list: (filters) => config.makeApiClient(CoreV1Api).listNamespacedConfigMap({ namespace, ...filters }),
    create: (name, labels) => api.createNamespacedConfigMap({ namespace, body: body(name, "first", labels) }),
    set: (name, value) => api.replaceNamespacedConfigMap({ namespace, name, body: body(name, value) }),
    remove: (name) => api.deleteNamespacedConfigMap({ namespace, name }),
  };
}

/** kubernetes-fluent-client reads KUBECONFIG for each request, so tests that use this run one at a time. */
export async function stageAsDefault(test, options) {
  const staged = await stage(test, options);
  process.env.KUBECONFIG = staged.kubeconfig;
  return staged;
}

async function startLink(upstreamPort) {
  const sockets = new Set();
  let isDown = false;
  let isMute = false;
  const server = createServer((client) => {
    if (isDown) return client.destroy();
    if (isMute) return sockets.add(client.on("error", () => {}));
    const upstream = connect(upstreamPort, "127.0.0.1");
    sockets.add(client);
    for (const [from, to] of [[client, upstream], [upstream, client]]) {
      from.on("error", () => {}).on("close", () => to.destroy()).pipe(to);
    }
    client.on("close", () => sockets.delete(client));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const cut = () => {
    isDown = true;
    for (const socket of sockets) socket.destroy();
  };
  const close = () => {
    cut();
    server.close();
  };
  return { port: server.address().port, sockets, cut, mute: () => (isMute = true), heal: () => (isDown = false), close };
}
