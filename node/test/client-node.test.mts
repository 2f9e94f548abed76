// Where the drop-in for client-node differs from the original.
import assert from "node:assert/strict";
import { describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { ListWatch, Watch, makeInformer } from "kube-vigil/client-node";
import { api, block, stage, summarize, until } from "./stage.mts";

function record(informer) {
  const log = [];
  for (const verb of ["add", "update", "delete"]) informer.on(verb, (object) => log.push(summarize(verb, object)));
  informer.on("error", (error) => log.push(`error ${error.kind}`));
  return log;
}

describe("kube-vigil/client-node", { concurrency: true }, () => {
  it("an informer takes repeated starts, recovers by itself, and really stops", async (test) => {
    const { config, path, namespace, link, list, create, set } = await stage(test);
    await create("a");
    const informer = makeInformer(config, path, list);
    const log = record(informer);
    await Promise.all([informer.start(), informer.start()]);
    await informer.start();
    link.cut();
    const { metadata } = await create("new");
    link.heal();
    await until(() => log.length > 1);
    assert.deepEqual([log.splice(0), informer.latestResourceVersion()], [["add a", "add new"], metadata.resourceVersion]);
    await informer.stop();
    await set("a", "second");
    await sleep(300);
    assert.deepEqual([log, informer.get("a", namespace).data.value], [[], "first"]);
  });

  it("a stop in the middle of the first list loses and repeats nothing", async (test) => {
    const { config, path, list, create, remove } = await stage(test);
    for (const name of ["a", "b", "c"]) await create(name);
    const informer = makeInformer(config, path, list);
    const stop = () => {
      informer.off("change", stop);
      void informer.stop();
    };
    const log = record(informer);
    informer.on("change", stop);
    await informer.start();
    assert.deepEqual(log.splice(0), ["add a"]);
    await remove("a");
    informer.on("delete", (object) => log.push(object.data.value));
    await informer.start();
    assert.deepEqual(log, ["add b", "add c", "delete a", "first"]);
    await informer.stop();
  });

  it("each selector holds for the list and for the watch", async (test) => {
    const { config, path, list, create } = await stage(test);
    const strangers = async (suffix) => {
      await create(`other-label${suffix}`, { tier: "front" });
      await create(`other-tier${suffix}`, { app: "web" });
    };
    await strangers("-1");
    await create("other-name", { app: "web", tier: "front" });
    const listFn = () => list({ labelSelector: "tier=front" });
    const informer = new ListWatch(path, new Watch(config), listFn, true, "app=web", "metadata.name!=other-name");
    const log = record(informer);
    await informer.start();
    await strangers("-2");
    await create("a", { app: "web", tier: "front" });
    await until(() => log.length > 0);
    assert.deepEqual(log, ["add a"]);
    await informer.stop();
  });

  it("an object from the watch has its type's shape too, and keeps what the type lacks", async (test) => {
    const { config, namespace } = await stage(test);
    const path = `/api/v1/namespaces/${namespace}/limitranges`;
    const informer = makeInformer(config, path, () => api.listNamespacedLimitRange({ namespace }));
    const added = new Promise((resolve) => informer.on("add", resolve));
    await informer.start();
    const spec = { limits: [{ type: "Container", _default: { cpu: "1" } }] };
    await api.createNamespacedLimitRange({ namespace, body: { metadata: { name: "a" }, spec } });
    const { metadata, spec: { limits: [limit] } } = await added;
    await informer.stop();
    assert.deepEqual([metadata.creationTimestamp instanceof Date, limit._default, limit.default], [true, { cpu: "1" }, { cpu: "1" }]);
  });

  it("what cannot be watched is an error", async (test) => {
    const { config, path, list } = await stage(test);
    await assert.rejects(makeInformer(config, `${path}/one`, list).start(), /not the path of a collection/);
    await assert.rejects(new Watch(config).watch(path, { sendInitialEvents: true }), /sendInitialEvents/);
    config.addAuthenticator({ isAuthProvider: () => true, applyAuthentication: async (_, request) => (request.headers["X-Key"] = "1") });
    await assert.rejects(new Watch(config).watch(path, {}), /authenticates by x-key/);
  });

  it("stale is an error where nobody listens for it, and live follows also after a restart", async (test) => {
    const { config, path, link, list } = await stage(test);
    const limit = { maxStaleness: 5000 };
    const [heeding, heedless] = [1, 2].map(() => makeInformer(config, path, list, undefined, limit));
    const [states, errors, ended] = [record(heeding), record(heedless), Promise.withResolvers()];
    for (const state of ["stale", "live"]) heeding.on(state, () => states.push(state));
    await Promise.all([heeding.start(), heedless.start(), new Watch(config, limit).watch(path, {}, assert.fail, ended.resolve)]);
    link.cut();
    await until(() => states.length > 0 && errors.length > 0);
    assert.equal((await ended.promise).kind, "Stale");
    await Promise.all([heeding.stop(), heedless.stop()]);
    link.heal();
    await heeding.start();
    await until(() => states.length > 1);
    await heeding.stop();
    assert.deepEqual([states, errors], [["stale", "live"], ["error Stale"]]);
  });

  it("a Watch resumes, and ends once: at an abort or a 410", async (test) => {
    const { config, path, link, create } = await stage(test);
    const start = async (query) => {
      const log = [];
      const callback = (phase, object) => log.push(object.code ?? summarize(phase, object));
      const controller = await new Watch(config).watch(path, query, callback, (error) => log.push(error?.name ?? error));
      return { log, controller };
    };
    const resumed = await start({ resourceVersion: (await create("before")).metadata.resourceVersion });
    await create("a");
    await until(() => resumed.log.length >= 1);
    link.cut();
    await create("b");
    link.heal();
    await until(() => resumed.log.length >= 2);
    resumed.controller.abort();
    const future = await start({ resourceVersion: "99999999" });
    await until(() => future.log.some((entry) => entry !== 410));
    assert.deepEqual([resumed.log, future.log], [["ADDED a", "ADDED b", "AbortError"], [410, null]]);
  });
});

// It blocks the event loop, so it runs after the others.
it("a Watch whose program was blocked gives what waits before it ends on time", async (test) => {
  const { config, path, create } = await stage(test);
  const names = Array.from({ length: 40 }, (_, number) => `object-${number}`);
  for (const name of names) await create(name);
  let calls = 0;
  const callback = () => calls++ === 0 && block(6100);
  const error = await new Promise((done) => new Watch(config).watch(path, { timeoutSeconds: 6 }, callback, done));
  assert.deepEqual([calls, error], [names.length, null]);
});
