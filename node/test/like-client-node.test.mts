// Each program runs on client-node and on the drop-in, under the same faults, and must see the same.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import * as original from "@kubernetes/client-node";
import * as ours from "kube-vigil/client-node";
import { admin, api, block, run, stage, summarize, until } from "./stage.mts";

/** `expected` keeps the two from agreeing on nothing. */
function alike(name, program, expected, options) {
  it(name, async (test) => {
    const [theirs, mine] = await Promise.all([original, ours].map(async (k8s) => program(k8s, await stage(test, options))));
    assert.deepEqual(theirs, expected, "client-node");
    assert.deepEqual(mine, theirs, "the drop-in");
  });
}

/** With the restart after an error that client-node needs. Errors are left out of the log. */
function informerOf(k8s, { config, path, list }, listFn = () => list(), labelSelector = undefined) {
  const [informer, log] = [k8s.makeInformer(config, path, listFn, labelSelector), []];
  for (const verb of ["add", "update", "delete"]) informer.on(verb, (object) => log.push(summarize(verb, object)));
  let restart;
  informer.on("error", () => (restart = setTimeout(() => informer.start(), 200)));
  const finish = async (last) => {
    await until(() => log.includes(last));
    informer.on("error", () => clearTimeout(restart));
    await informer.stop();
    return log;
  };
  return { informer, log, finish };
}

function nth(prefix, count) {
  return Array.from({ length: count }, (_, number) => `${prefix}${number}`);
}

describe("the informer and Watch of client-node", { concurrency: true }, () => {
  it("every export is there", () => assert.deepEqual(Object.keys(ours), Object.keys(original)));

  alike(
    "the order of events and of list(), and what a listener reads",
    async (k8s, staged) => {
      const { namespace, create, set, remove } = staged;
      for (const name of ["c", "a", "b"]) await create(name);
      const { informer, log, finish } = informerOf(k8s, staged);
      informer.on("connect", () => log.length === 0 && log.push("connect"));
      informer.on("change", (object) => {
        const names = informer.list().map((it) => it.metadata.name);
        log.push(`${names.join("")} ${informer.get(object.metadata.name, namespace) === object}`);
      });
      await informer.start();
      log.push("started");
      await remove("a");
      await create("a");
      const { metadata } = await set("b", "second");
      await finish("update b");
      const outside = [informer.get(undefined), informer.get("a"), informer.get("a", "other"), informer.list("other")];
      return [log, outside, informer.list(namespace).length, informer.latestResourceVersion() === metadata.resourceVersion];
    },
    [
      "connect,add a,a true,add b,ab true,add c,abc true,started,delete a,bc false,add a,bca true,update b,bca true".split(","),
      [undefined, undefined, undefined, []],
      3,
      true,
    ],
  );

  for (const [name, interrupt, resume] of [
    ["what comes and goes in an outage", (_, link) => link.cut(), (_, link) => link.heal()],
    ["what comes and goes between a stop and a start", (informer) => informer.stop(), (informer) => informer.start()],
  ]) {
    alike(
      name,
      async (k8s, staged) => {
        const { link, create, set, remove } = staged;
        await create("a");
        const { informer, log, finish } = informerOf(k8s, staged);
        await informer.start();
        await create("gone");
        await remove("gone");
        await until(() => log.includes("delete gone"));
        await interrupt(informer, link);
        await create("b");
        await set("a", "second");
        await set("a", "third");
        await remove("b");
        await create("last");
        await resume(informer, link);
        return finish("add last");
      },
      ["add a", "add gone", "delete gone", "add b", "update a", "update a", "delete b", "add last"],
    );
  }

  for (const [name, listOf] of [
    ["a selector in the list function", (list) => () => list({ labelSelector: "app=web" })],
    ["the same after an await", (list) => () => sleep(1).then(() => list({ labelSelector: "app=web" }))],
    [
      "a filter in the list function's own code",
      (list) => async () => {
        const all = await list();
        return { ...all, items: all.items.filter((it) => it.metadata.labels) };
      },
    ],
  ]) {
    alike(
      name,
      async (k8s, staged) => {
        const { create, list } = staged;
        for (const each of ["a", "b"]) await create(each, { app: "web" });
        await create("outside");
        const { informer, finish } = informerOf(k8s, staged, listOf(list));
        await informer.start();
        await create("last", { app: "web" });
        return [await finish("add last"), informer.list().length];
      },
      [["add a", "add b", "add last"], 3],
    );
  }

  alike(
    "a list function for one namespace, on the path of all",
    async (k8s, staged) => {
      const labels = { test: staged.namespace };
      const elsewhere = (name) => api.createNamespacedConfigMap({ namespace: "default", body: { metadata: { generateName: name, labels } } });
      await elsewhere("old");
      await staged.create("a", labels);
      const { informer, log, finish } = informerOf(k8s, { ...staged, path: "/api/v1/configmaps" }, undefined, `test=${staged.namespace}`);
      await informer.start();
      await elsewhere("new");
      await until(() => log.length > 1);
      return (await finish(log[1])).map((line) => line.slice(0, 7));
    },
    ["add a", "add new"],
  );

  alike(
    "a subclass of Watch is called",
    async (k8s, { config, path, list, create }) => {
      class OnlyB extends k8s.Watch {
        watch(to, query, ...callbacks) {
          return super.watch(to, { ...query, fieldSelector: "metadata.name=b" }, ...callbacks);
        }
      }
      const informer = new k8s.ListWatch(path, new OnlyB(config), list, false);
      const added = new Promise((resolve) => informer.on("add", resolve));
      await informer.start();
      for (const name of ["a", "b"]) await create(name);
      return (await added.finally(() => informer.stop())).metadata.name;
    },
    "b",
  );

  alike(
    "a list of raw JSON gives raw objects",
    async (k8s, { config, namespace }) => {
      const [custom, collection] = [config.makeApiClient(k8s.CustomObjectsApi), { group: "networking.k8s.io", version: "v1", plural: "networkpolicies", namespace }];
      const spec = { podSelector: {}, ingress: [{ from: [{ podSelector: {} }] }] };
      await custom.createNamespacedCustomObject({ ...collection, body: { metadata: { name: "p" }, spec } });
      const path = `/apis/networking.k8s.io/v1/namespaces/${namespace}/networkpolicies`;
      const informer = k8s.makeInformer(config, path, () => custom.listNamespacedCustomObject(collection));
      await informer.start();
      await informer.stop();
      const [policy] = informer.list();
      return [Object.keys(policy.spec.ingress[0]), typeof policy.metadata.creationTimestamp];
    },
    [["from"], "string"],
  );

  alike(
    "starts in a loop until one has no error",
    async (k8s, { config, path, link, list, create }) => {
      await create("a");
      link.cut();
      setTimeout(link.heal, 2000);
      const informer = k8s.makeInformer(config, path, list);
      let hasFailed = true;
      informer.on("error", () => (hasFailed = true));
      while (hasFailed) {
        await sleep(100);
        hasFailed = false;
        await informer.start();
      }
      await informer.stop();
      return informer.list().length;
    },
    1,
  );

  alike(
    "a list function that looks at its list gets it whole",
    async (k8s, staged) => {
      for (const name of ["a", "b", "c"]) await staged.create(name);
      let count;
      const { informer, finish } = informerOf(k8s, staged, () => {
        const listed = staged.list();
        listed.then((list) => (count = list.items.length));
        return listed;
      });
      await informer.start();
      await finish("add c");
      return count;
    },
    3,
  );

  alike(
    "so does a program that awaits that list later",
    async (k8s, staged) => {
      for (const name of ["a", "b", "c"]) await staged.create(name);
      let [listed, calls] = [undefined, 0];
      const { informer, finish } = informerOf(k8s, staged, () => {
        calls++;
        return (listed = staged.list());
      });
      await informer.start();
      await finish("add c");
      return [(await listed).items.length, calls];
    },
    [3, 1],
  );

  alike(
    "two informers that share one promise of a list",
    async (k8s, staged) => {
      for (const name of ["a", "b"]) await staged.create(name, { app: "web" });
      await staged.create("outside");
      let listed;
      const both = [1, 2].map(() => informerOf(k8s, staged, () => (listed ??= staged.list({ labelSelector: "app=web" }))));
      await Promise.all(both.map(({ informer }) => informer.start()));
      return Promise.all(both.map(({ finish }) => finish("add b")));
    },
    [1, 2].map(() => ["add a", "add b"]),
  );

  alike(
    "a plain object in place of the KubeConfig",
    async (k8s, staged) => {
      await staged.create("a");
      const methods = ["getCurrentCluster", "getCurrentUser", "applyToHTTPSOptions", "applyToFetchOptions", "applySecurityAuthentication"];
      const config = Object.fromEntries(methods.map((name) => [name, (...args) => staged.config[name](...args)]));
      const { informer, finish } = informerOf(k8s, { ...staged, config });
      await informer.start();
      return [await finish("add a"), Object.keys(Object.prototype)];
    },
    [["add a"], []],
  );

  alike(
    "an object has the shape of its type, and survives a write",
    async (k8s, { config, namespace }) => {
      const networking = config.makeApiClient(k8s.NetworkingV1Api);
      const spec = { podSelector: {}, ingress: [{ _from: [{ podSelector: { matchLabels: { app: "web" } } }] }] };
      await networking.createNamespacedNetworkPolicy({ namespace, body: { metadata: { name: "p" }, spec } });
      const path = `/apis/networking.k8s.io/v1/namespaces/${namespace}/networkpolicies`;
      const informer = k8s.makeInformer(config, path, () => networking.listNamespacedNetworkPolicy({ namespace }));
      await informer.start();
      const body = informer.get("p", namespace);
      await informer.stop();
      body.metadata.labels = { edited: "yes" };
      const written = await networking.replaceNamespacedNetworkPolicy({ namespace, name: "p", body });
      const times = [body.metadata.creationTimestamp, body.metadata.managedFields[0].time];
      return [times.map((it) => it.getTime() > 0), written.spec.ingress[0]._from.length];
    },
    [[true, true], 1],
  );

  alike(
    "a refusal",
    async (k8s, { config, path, list }) => {
      const [informer, errors] = [k8s.makeInformer(config, path, () => list()), []];
      informer.on("error", (error) => errors.push(error instanceof k8s.ApiException && error.code));
      await informer.start();
      await new k8s.Watch(config).watch(path, {}, assert.fail, (error) => errors.push(error.statusCode));
      await new k8s.Watch(admin).watch("/apis/none.example.com/v1/things", {}, assert.fail, (error) => errors.push(error.statusCode));
      return errors;
    },
    [403, 403, 404],
    { token: process.env.POWERLESS_TOKEN },
  );

  alike(
    "an outage at the start",
    async (k8s, staged) => {
      const { config, path, link, create } = staged;
      await create("a");
      link.cut();
      const { informer, log, finish } = informerOf(k8s, staged);
      informer.on("error", () => log.length === 0 && log.push("error"));
      await informer.start();
      await new k8s.Watch(config).watch(path, {}, assert.fail, (error) => log.push(`done ${error instanceof Error}`));
      link.heal();
      return finish("add a");
    },
    ["error", "done true", "add a"],
  );

  alike(
    "a token that the program renews",
    async (k8s, staged) => {
      const { config, namespace, link, create, list } = staged;
      const tokenOf = async (name) => {
        await api.createNamespacedServiceAccount({ namespace, body: { metadata: { name } } });
        const roleRef = { apiGroup: "rbac.authorization.k8s.io", kind: "ClusterRole", name: "cluster-admin" };
        const body = { metadata: { name }, roleRef, subjects: [{ kind: "ServiceAccount", name, namespace }] };
        await admin.makeApiClient(k8s.RbacAuthorizationV1Api).createNamespacedRoleBinding({ namespace, body });
        return (await api.createNamespacedServiceAccountToken({ namespace, name, body: { spec: { audiences: [] } } })).status.token;
      };
      const [first, second] = [await tokenOf("first"), await tokenOf("second")];
      config.users[0].token = first;
      await until(() => list().then(Boolean, () => false));
      const { informer, finish } = informerOf(k8s, staged);
      await informer.start();
      await api.deleteNamespacedServiceAccount({ namespace, name: "first" });
      await until(() => list().then(() => sleep(300), (error) => error.code === 401));
      config.users[0].token = second;
      link.cut();
      link.heal();
      await create("a");
      return finish("add a");
    },
    ["add a"],
  );

  for (const [name, authenticate] of [
    [
      "the in-cluster form of a token",
      (config, token, tokenFile) => {
        writeFileSync(tokenFile, token);
        config.users[0].authProvider = { name: "tokenFile", config: { tokenFile } };
      },
    ],
    [
      "a custom authenticator",
      (config, token) => {
        const applyAuthentication = async (_, request) => (request.headers.Authorization = `Bearer ${token}`);
        config.addAuthenticator({ isAuthProvider: () => true, applyAuthentication });
      },
    ],
  ]) {
    alike(
      name,
      async (k8s, staged) => {
        const { config, kubeconfig, create } = staged;
        const { name: user, token } = config.users[0];
        config.users[0] = { name: user };
        authenticate(config, token, `${kubeconfig}.token`);
        const { informer, finish } = informerOf(k8s, staged);
        await informer.start();
        await create("a");
        return finish("add a");
      },
      ["add a"],
    );
  }

  alike(
    "a deletion right after watch() has resolved",
    async (k8s, { config, path, create, remove }) => {
      const log = [];
      for (const name of nth("n", 10)) {
        await create(name);
        const query = { fieldSelector: `metadata.name=${name}` };
        const ended = Promise.withResolvers();
        const callback = (phase) => log.push(phase) && phase === "DELETED" && controller.abort();
        const controller = await new k8s.Watch(config).watch(path, query, callback, ended.resolve);
        await remove(name);
        log.push((await ended.promise).name);
      }
      return log;
    },
    nth("", 10).flatMap(() => ["ADDED", "DELETED", "AbortError"]),
  );

  alike(
    "a query in the path, a version, a timeout, and a callback that throws",
    async (k8s, { config, path, create }) => {
      const { resourceVersion } = (await create("before", { app: "web" })).metadata;
      for (const name of ["a", "b"]) await create(name, { app: "web" });
      await create("outside");
      const [log, ended] = [[], Promise.withResolvers()];
      const callback = (phase, object, event) => {
        log.push([summarize(phase, object), Object.keys(event), typeof object.metadata.creationTimestamp]);
        throw new Error("the callback's own fault");
      };
      await new k8s.Watch(config).watch(`${path}?labelSelector=app%3Dweb`, { resourceVersion, timeoutSeconds: 20 }, callback, ended.resolve);
      return [await ended.promise, log];
    },
    [null, ["a", "b"].map((name) => [`ADDED ${name}`, ["type", "object"], "string"])],
  );

  alike(
    "a listener that throws, and NODE_EXTRA_CA_CERTS",
    async (k8s, { config, kubeconfig, namespace, path, create }) => {
      const [cluster, authority] = [config.clusters[0], `${kubeconfig}.pem`];
      const request = {};
      await config.applyToHTTPSOptions(request);
      writeFileSync(authority, request.ca);
      config.clusters[0] = { name: cluster.name, server: cluster.server };
      writeFileSync(kubeconfig, config.exportConfig());
      await create("a");
      const script = `import * as k8s from "${k8s === ours ? "kube-vigil/client-node" : "@kubernetes/client-node"}";
        const config = new k8s.KubeConfig();
        config.loadFromDefault();
        const [api, namespace] = [config.makeApiClient(k8s.CoreV1Api), "${namespace}"];
        const informer = k8s.makeInformer(config, "${path}", () => api.listNamespacedConfigMap({ namespace }));
        const fail = () => { throw new Error("in the start"); };
        informer.on("add", fail);
        await informer.start().catch((error) => console.log(error.message));
        informer.off("add", fail);
        informer.on("delete", () => { throw new Error("later"); });
        await informer.start();
        await api.deleteNamespacedConfigMap({ namespace, name: "a" });`;
      const { code, stdout, stderr } = await run(script, { KUBECONFIG: kubeconfig, NODE_EXTRA_CA_CERTS: authority });
      return [code, stdout, stderr.includes("Error: later")];
    },
    [1, "in the start\n", true],
  );
});

// It blocks the event loop, so it runs after the others.
alike(
  "a slow listener gets every event",
  async (k8s, staged) => {
    const { informer, finish } = informerOf(k8s, staged);
    await informer.start();
    staged.link.cut();
    for (const name of nth("n", 20)) {
      await staged.create(name);
      await staged.remove(name);
    }
    informer.on("add", (object) => block(object.metadata.name === "n0" ? 1500 : 0));
    staged.link.heal();
    return finish("delete n19");
  },
  nth("n", 20).flatMap((name) => [`add ${name}`, `delete ${name}`]),
);
