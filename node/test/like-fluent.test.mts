// Each program runs on kubernetes-fluent-client and on the drop-in, under the same faults, and must see the same.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { delimiter } from "node:path";
import { it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { ApiextensionsV1Api } from "@kubernetes/client-node";
import * as ours from "kube-vigil/fluent";
import * as original from "kubernetes-fluent-client";
import { admin, run, stageAsDefault, summarize, until } from "./stage.mts";

/** `expected` keeps the two from agreeing on nothing. */
function alike(name, program, expected, options) {
  it(name, async (test) => {
    const theirs = await program(original, await stageAsDefault(test, options));
    assert.deepEqual(theirs, expected, "kubernetes-fluent-client");
    assert.deepEqual(await program(ours, await stageAsDefault(test, options)), theirs, "the drop-in");
  });
}

/** `log` has each call as it ends. */
function watcherOf(actions, callback = () => {}, config = {}) {
  const log = [];
  const logged = async (object, phase) => {
    await callback(object, phase);
    log.push(summarize(phase, object));
  };
  const watcher = actions.Watch(logged, { resyncDelaySec: 0.1, ...config });
  const finish = async (last) => {
    await until(() => log.includes(last));
    watcher.close();
    return log;
  };
  return { watcher, log, finish };
}

it("every export is there", () => {
  assert.deepEqual(Object.keys(original).filter((name) => ours[name] !== original[name]), ["K8s", "WatchEvent"]);
  assert.deepEqual(Object.entries(original.WatchEvent).filter(([name, value]) => ours.WatchEvent[name] !== value), []);
  for (const chain of [(it) => it, (it) => it.InNamespace("a"), (it) => it.WithLabel("a").WithField("b", "c")]) {
    assert.deepEqual(Object.keys(chain(ours.K8s(ours.kind.Pod))), Object.keys(chain(original.K8s(original.kind.Pod))));
  }
});

alike(
  "the events of a start, the verbs, and a deleted object's body",
  async ({ K8s, kind }, { namespace, path, create }) => {
    await create("a");
    const bodies = [];
    const { watcher, log, finish } = watcherOf(K8s(kind.ConfigMap).InNamespace(namespace), (object) => bodies.push(object.data.value));
    const describe = { list: (list) => [list.kind, list.items.length], connect: (to) => to === path, inc_resync_failure_count: Number };
    for (const event of Object.values(original.WatchEvent).filter((it) => it !== "abort")) {
      watcher.events.on(event, (first) => log.push(`${event} ${describe[event]?.(first) ?? typeof first}`));
    }
    log.push((await watcher.start()) instanceof AbortController);
    await K8s(kind.ConfigMap).Apply({ metadata: { name: "a", namespace }, data: { value: "second" } }, { force: true });
    await K8s(kind.ConfigMap).InNamespace(namespace).Delete("a");
    return [await finish("DELETED a"), bodies];
  },
  [
    ["init_cache_miss string", "list ConfigMapList,1", "cache_miss string", "ADDED a", "data object", "connect true"].concat(
      ["inc_resync_failure_count 0", true, "MODIFIED a", "data object", "DELETED a", "data object"],
    ),
    ["first", "second", "second"],
  ],
);

alike(
  "a slow callback gets every event",
  async ({ K8s, kind }, { namespace, create, remove }) => {
    const { watcher, log } = watcherOf(K8s(kind.ConfigMap).InNamespace(namespace), () => sleep(300));
    await watcher.start();
    for (let number = 0; number < 40; number++) await create(`n${number}`).then(() => remove(`n${number}`));
    await until(() => log.length >= 80);
    watcher.close();
    return [log.length, new Set(log).size];
  },
  [80, 80],
);

alike(
  "a callback that awaits another object's event",
  async ({ K8s, kind }, { namespace, create }) => {
    const [waiting, other] = [Promise.withResolvers(), Promise.withResolvers()];
    const callback = ({ metadata }) => (metadata.name === "a" ? (waiting.resolve(), other.promise.then(() => sleep(1))) : other.resolve());
    const { watcher, finish } = watcherOf(K8s(kind.ConfigMap).InNamespace(namespace), callback);
    await watcher.start();
    await create("a");
    await waiting.promise;
    await create("b");
    return finish("ADDED a");
  },
  ["ADDED b", "ADDED a"],
);

alike(
  "a callback that throws gets the object again, or its next change",
  async ({ K8s, kind }, { namespace, create, set }) => {
    await create("once");
    await create("first");
    let throws = 0;
    const callback = ({ metadata, data }) => {
      if (metadata.name === "once" ? throws++ === 0 : data.value === "first") throw new Error("not yet");
    };
    const { watcher, log, finish } = watcherOf(K8s(kind.ConfigMap).InNamespace(namespace), callback);
    const errors = new Set();
    watcher.events.on("data_error", (error) => errors.add(error.message));
    await watcher.start();
    await until(() => log.includes("ADDED once"));
    await set("first", "second");
    await until(() => log.length > 1);
    return [(await finish("ADDED once")).map((call) => call.split(" ")[1]), [...errors]];
  },
  [["once", "first"], ["not yet"]],
);

alike(
  "a deletion whose callback always throws holds up no successor",
  async ({ K8s, kind }, { namespace, create, remove }) => {
    await create("a");
    const { watcher, log } = watcherOf(K8s(kind.ConfigMap).InNamespace(namespace), (_, phase) => assert.notEqual(phase, "DELETED"));
    await watcher.start();
    await remove("a");
    await create("a");
    await until(() => log.length > 1);
    watcher.close();
    return log;
  },
  ["ADDED a", "ADDED a"],
);

alike(
  "of several kubeconfigs, the watch takes the context that the verbs take",
  async ({ K8s, kind }, { kubeconfig, config, namespace, create }) => {
    const powerless = {
      clusters: [{ name: "other", cluster: { server: config.clusters[0].server, "certificate-authority-data": config.clusters[0].caData } }],
      users: [{ name: "other", user: { token: process.env.POWERLESS_TOKEN } }],
      contexts: [{ name: "other", context: { cluster: "other", user: "other" } }],
      "current-context": "other",
    };
    writeFileSync(`${kubeconfig}.first`, JSON.stringify(powerless));
    process.env.KUBECONFIG = `${kubeconfig}.first${delimiter}${kubeconfig}`;
    await create("a");
    const { watcher, log } = watcherOf(K8s(kind.ConfigMap).InNamespace(namespace));
    await watcher.start();
    watcher.close();
    return log;
  },
  ["ADDED a"],
);

alike(
  "label terms, and the filters that Pepr adds",
  async ({ K8s, kind }, { namespace, create }) => {
    await create("bare");
    for (const app of ["x", "y", "z"]) await create(app, { app });
    const extras = { name: "", annotations: {}, namespaces: [], regexName: "", regexNamespaces: [], deletionTimestamp: false, kindOverride: undefined };
    const seen = [];
    for (const term of [["!app"], ["app in (x,y)"], ["app"], ["app", "z"], ["app!", "z"]]) {
      const { watcher, log } = watcherOf(K8s(kind.ConfigMap, { ...extras }).InNamespace(namespace).WithLabel(...term), undefined, { useHTTP2: true });
      await watcher.start();
      watcher.close();
      seen.push(log.map((call) => call.split(" ")[1]).join());
    }
    return seen;
  },
  ["bare", "x,y", "x,y,z", "z", "bare,x,y"],
);

alike(
  "an outage",
  async ({ K8s, kind }, { namespace, link, create, set, remove }) => {
    for (const name of ["changed", "gone"]) await create(name);
    const { watcher, log } = watcherOf(K8s(kind.ConfigMap).InNamespace(namespace));
    const events = new Set();
    await watcher.start();
    for (const event of ["network_error", "reconnect", "connect"]) watcher.events.on(event, () => events.add(event));
    link.cut();
    await set("changed", "second");
    await remove("gone");
    await until(() => events.has("network_error"));
    link.heal();
    await until(() => log.length >= 4 && events.has("connect"));
    watcher.close();
    return [log, events.size >= 2];
  },
  [["ADDED changed", "ADDED gone", "MODIFIED changed", "DELETED gone"], true],
);

alike(
  "a kind whose CRD comes later",
  async ({ K8s, GenericKind }, { namespace }) => {
    const kindOverride = { kind: "Thing", group: `${namespace}.example.com`, version: "v1" };
    const { watcher, log, finish } = watcherOf(K8s(GenericKind, { kindOverride, namespace }));
    watcher.events.once("list_error", () => log.push("list_error"));
    await watcher.start();
    const versions = [{ name: "v1", served: true, storage: true, schema: { openAPIV3Schema: { type: "object" } } }];
    const spec = { group: kindOverride.group, scope: "Namespaced", names: { kind: "Thing", plural: "things" }, versions };
    await admin.makeApiClient(ApiextensionsV1Api).createCustomResourceDefinition({ body: { metadata: { name: `things.${spec.group}` }, spec } });
    await until(() => K8s(GenericKind, { kindOverride }).Create({ metadata: { name: "a", namespace } }).catch(() => false));
    return finish("ADDED a");
  },
  ["list_error", "ADDED a"],
);

alike(
  "a listener for give_up that throws ends the process",
  async (library, { kubeconfig }) => {
    const script = `import { K8s, kind } from "${library === ours ? "kube-vigil/fluent" : "kubernetes-fluent-client"}";
      const watcher = K8s(kind.Secret).Watch(() => {}, { resyncFailureMax: 1, resyncDelaySec: 0.1 });
      watcher.events.on("give_up", () => { throw new Error("restart me"); });
      process.on("unhandledRejection", () => {});
      await watcher.start();
      console.log("started");`;
    const { code, stdout, stderr } = await run(script, { KUBECONFIG: kubeconfig });
    return [code, stdout, stderr.includes("Error: restart me")];
  },
  [1, "started\n", true],
  { token: process.env.POWERLESS_TOKEN },
);
