import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { ListWatch, Watch, makeInformer } from "kube-vigil/client-node";
import { stage, summarize, until } from "./stage.mts";

const unused = () => assert.fail("listFn was called");

function record(informer) {
  const log = [];
  for (const verb of ["add", "update", "delete"]) informer.on(verb, (object) => log.push(summarize(verb, object)));
  informer.on("error", (error) => log.push(`error ${error.statusCode}`));
  return log;
}

describe("kube-vigil/client-node", { concurrency: true }, () => {
  it("an informer takes repeated starts, really stops, and then tells only the differences", async (test) => {
    const { config, path, namespace, link, create, set, remove } = await stage(test);
    for (const name of ["changed", "gone", "replaced", "same"]) await create(name);
    const informer = makeInformer(config, path, unused);
    const log = record(informer);
    await Promise.all([informer.start(), informer.start()]);
    await informer.start();
    assert.deepEqual(log.splice(0).sort(), ["add changed", "add gone", "add replaced", "add same"]);

    link.cut();
    const { metadata } = await create("new");
    link.heal();
    await until(() => log.length > 0);
    assert.deepEqual([log.splice(0), informer.latestResourceVersion()], [["add new"], metadata.resourceVersion]);

    await informer.stop();
    await set("changed", "second");
    await remove("gone");
    await remove("replaced");
    await create("replaced");
    await sleep(300);
    assert.deepEqual([log, informer.get("changed", namespace).data.value], [[], "first"]);
    informer.on("delete", (object) => log.push(`body ${object.data.value}`));
    await informer.start();
    assert.ok(log.indexOf("delete replaced") < log.indexOf("add replaced"));
    assert.deepEqual(log.sort(), ["add replaced", "body first", "body first", "delete gone", "delete replaced", "update changed"]);
    assert.deepEqual([informer.list().length, informer.list("other")], [4, []]);
    await informer.stop();
  });

  it("a stop from a listener loses nothing, and a listener that throws stops nothing", async (test) => {
    const { config, path, create } = await stage(test);
    for (const name of ["a", "b", "c"]) await create(name);
    const informer = makeInformer(config, path, unused);
    const stop = () => {
      informer.off("change", stop);
      void informer.stop();
      throw new Error("a listener's own fault");
    };
    const log = record(informer);
    informer.on("change", stop);
    await informer.start();
    assert.equal(log.length, 1);
    await informer.start();
    assert.deepEqual(log.sort(), ["add a", "add b", "add c"]);
    await informer.stop();
  });

  it("a ListWatch starts by itself, with selectors and the in-cluster form of a token", async (test) => {
    const { config, kubeconfig, path, create } = await stage(test);
    const tokenFile = `${kubeconfig}.token`;
    writeFileSync(tokenFile, config.users[0].token);
    config.users[0] = { name: config.users[0].name, authProvider: { name: "tokenFile", config: { tokenFile } } };
    await create("other-label");
    await create("other-name", { app: "web" });
    await create("a", { app: "web" });
    const informer = new ListWatch(path, new Watch(config), unused, true, "app=web", "metadata.name!=other-name");
    const log = record(informer);
    await informer.start();
    assert.deepEqual(log, ["add a"]);
    await informer.stop();
  });

  it("what cannot be watched is an error", async (test) => {
    const { config, path } = await stage(test, { token: process.env.POWERLESS_TOKEN });
    const informer = makeInformer(config, path, unused);
    const log = record(informer);
    await informer.start();
    assert.deepEqual([new Set(log), informer.health()], [new Set(["error 403"]), undefined]);
    await assert.rejects(makeInformer(config, `${path}/one`, unused).start(), /not the path of a collection/);
    await assert.rejects(new Watch(config).watch(path, { sendInitialEvents: true }), /sendInitialEvents/);
    config.addAuthenticator({});
    await assert.rejects(informer.start(), /custom authenticator/);
  });

  it("a Watch that cannot reach the server says so, and can be aborted", async (test) => {
    const { config, path, link } = await stage(test);
    link.cut();
    const [watch, done] = [new Watch(config), Promise.withResolvers()];
    const heard = once(watch, "notice");
    const controller = await watch.watch(path, {}, assert.fail, done.resolve);
    assert.equal((await heard)[0].error.kind, "Network");
    controller.abort();
    assert.equal((await done.promise).name, "AbortError");
  });

  it("an informer that was stopped while stale says live after its restart", async (test) => {
    const { config, path, link } = await stage(test);
    const informer = makeInformer(config, path, unused);
    const log = [];
    for (const state of ["stale", "live"]) informer.on(state, () => log.push(state));
    await informer.start();
    link.cut();
    await until(() => log.length > 0);
    await informer.stop();
    link.heal();
    await informer.start();
    await informer.stop();
    assert.deepEqual(log, ["stale", "live"]);
  });

  it("a Watch resumes, and ends once: at an abort, a timeout or a 410", async (test) => {
    const { config, path, link, create } = await stage(test);
    const { resourceVersion } = (await create("before")).metadata;
    const start = async (query) => {
      const log = [];
      const callback = (phase, object) => log.push(object.code ?? summarize(phase, object));
      const controller = await new Watch(config).watch(path, query, callback, (error) => log.push(error?.name ?? error));
      return { log, controller };
    };
    const resumed = await start({ resourceVersion });
    await create("a");
    await until(() => resumed.log.length === 1);
    link.cut();
    await create("b");
    link.heal();
    await until(() => resumed.log.length === 2);
    resumed.controller.abort();
    const [timed, future] = [await start({ timeoutSeconds: 8, fieldSelector: "metadata.name=a" }), await start({ resourceVersion: "99999999" })];
    await until(() => timed.log.length === 2 && future.log.length === 2);
    assert.deepEqual([resumed.log, timed.log, future.log], [["ADDED a", "ADDED b", "AbortError"], ["ADDED a", null], [410, null]]);
  });
});

// It blocks the event loop, so it runs after the others.
it("a Watch whose program was blocked gives what waits before it ends on time", async (test) => {
  const { config, path, create } = await stage(test);
  const names = Array.from({ length: 40 }, (_, number) => `object-${number}`);
  for (const name of names) await create(name);
  let calls = 0;
  const callback = () => calls++ === 0 && Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 6100);
  const error = await new Promise((done) => new Watch(config).watch(path, { timeoutSeconds: 6 }, callback, done));
  assert.deepEqual([calls, error], [names.length, null]);
});
