import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { Worker } from "node:worker_threads";
import { VigilError, cache, waitUntil, watch } from "kube-vigil";
import { stage, summarize, until } from "./stage.mts";

describe("watch, cache and waitUntil", { concurrency: true }, () => {
  it("a watch gives each event once through an outage, and says when it is stale", async (test) => {
    const { kubeconfig, link, create, set, remove } = await stage(test);
    await create("a");
    const configMaps = watch("cm", { kubeconfig, maxStaleness: 5000 });
    const events = configMaps[Symbol.asyncIterator]();
    const next = async () => {
      const { value } = await events.next();
      return summarize(value.type, value.object);
    };
    assert.deepEqual([await next(), await next()], ["ADDED a", "SYNCED"]);
    link.cut();
    await set("a", "second");
    await remove("a");
    const [health] = await once(configMaps, "stale");
    assert.equal(health.state, "stale");
    link.heal();
    await once(configMaps, "live");
    assert.deepEqual([await next(), await next()], ["MODIFIED a", "DELETED a"]);
    configMaps.close();
    assert.equal((await events.next()).done, true);
  });

  it("a cache is fresh only while it is proven", async (test) => {
    const { kubeconfig, namespace, link, create, remove } = await stage(test);
    await create("a", { app: "web" });
    const maps = await cache("configmaps", { kubeconfig, maxStaleness: 5000 });
    await create("b");
    await maps.catchUp();
    assert.equal(maps.fresh().get(namespace, "b").data.value, "first");
    assert.deepEqual(maps.list({ labelSelector: "app=web" }).map((it) => it.metadata.name), ["a"]);
    assert.equal(maps.size, 2);
    for (const read of [() => maps.get("other", "a"), () => maps.get("a"), () => maps.list("other"), () => maps.list({ name: "a" })]) {
      assert.throws(read, { kind: "InvalidInput" });
    }

    link.cut();
    await remove("a");
    await assert.rejects(maps.catchUp(200), { name: "VigilError", kind: "Timeout" });
    assert.throws(() => maps.fresh(100), { kind: "Stale" });
    await until(() => maps.health().state === "stale");
    const reads = [(it) => it.get(namespace, "a"), (it) => it.get(namespace, "none"), (it) => it.list(), (it) => it.size];
    for (const read of [...reads, (it) => it.fresh()]) assert.throws(() => read(maps), { kind: "Stale" });
    assert.equal(maps.lastKnown().get(namespace, "a").data.value, "first");
    assert.deepEqual([maps.lastKnown().list().length, maps.lastKnown().size], [2, 2]);
    assert.throws(() => maps.lastKnown().list({ namespace: "other" }), { kind: "InvalidInput" });
    assert.ok(maps.age() >= 5000);
    link.heal();
    await once(maps, "live");
    assert.equal(maps.fresh().get(namespace, "a"), undefined);
    maps.close();
    for (const read of [...reads, (it) => it.fresh()]) assert.throws(() => read(maps), { kind: "Closed" });
    assert.equal(maps.lastKnown().size, 1);
  });

  it("a cache waits for a kind that may yet be installed", async (test) => {
    const { kubeconfig } = await stage(test);
    const missing = cache("gadgets.late.example.com", { kubeconfig, syncTimeout: 10000 });
    await assert.rejects(missing, { kind: "UnknownKind", message: /^timed out after 10s/ });
    await assert.rejects(cache("configmapz", { kubeconfig }), { kind: "UnknownKind", message: /^(?!timed out).*did you mean/ });
  });

  it("a wait passes, fails and times out with the cause", async (test) => {
    const { kubeconfig, create, set } = await stage(test);
    await create("a");
    const is = (value) => `jsonpath={.data.value}=${value}`;
    await assert.rejects(waitUntil("cm", is("done"), { kubeconfig, timeout: 0 }), { kind: "Timeout", message: /another value/ });
    await assert.rejects(waitUntil("cm", is("done"), { kubeconfig, timeout: 3000 }), { kind: "Timeout", message: /^timed out after 3s/ });
    await assert.rejects(waitUntil("cm", is("done"), { kubeconfig, failOn: is("first") }), { kind: "WaitFailed" });
    const done = waitUntil("cm", ["create", is("done")], { kubeconfig, name: "a" });
    await set("a", "done");
    assert.deepEqual((await done).map((it) => it.data.value), ["done"]);
  });

  it("a wait names the match that was deleted", async (test) => {
    const { kubeconfig, link, create, remove } = await stage(test);
    await create("a", { app: "web" });
    const waited = waitUntil("cm", "jsonpath={.data.value}=done", { kubeconfig, labelSelector: "app=web", timeout: 8000 }).catch((error) => error);
    await until(() => link.sockets.size > 0);
    await sleep(4000);
    await remove("a");
    const { kind, message, objects } = await waited;
    assert.match(message, /is left: ConfigMap .*\/a was deleted .*another value/);
    assert.deepEqual([kind, objects.map((it) => [it.name, it.state])], ["Timeout", [["a", "missing"]]]);
  });

  it("a wait for a manifest passes only for its revision", async (test) => {
    const { kubeconfig, create, set } = await stage(test);
    await create("a");
    const object = { apiVersion: "v1", kind: "ConfigMap", metadata: { name: "a" }, data: { value: "second" } };
    const absent = { apiVersion: "v1", kind: "Secret", metadata: { name: "b" } };
    const error = await waitUntil({ manifest: [object, absent] }, "ready", { kubeconfig, timeout: 0 }).catch((it) => it);
    assert.deepEqual(error.objects.map((it) => [it.name, it.state]), [["b", "missing"], ["a", "waiting"]]);
    assert.equal((await waitUntil({ manifest: object }, "ready", { kubeconfig, anyRevision: true })).length, 1);
    writeFileSync(`${kubeconfig}.yaml`, [object, absent].map((it) => JSON.stringify(it)).join("\n---\n"));
    const done = waitUntil({ files: `${kubeconfig}.yaml` }, "ready", { kubeconfig, skip: ["Secret"] });
    await set("a", "second");
    assert.deepEqual((await done).map((it) => it.data.value), ["second"]);
    for (const [release, options] of [[{ manifest: "a: [" }], [{ files: "none" }], [{ file: "a" }], [{ manifest: object }, { name: "a" }]]) {
      await assert.rejects(waitUntil(release, "ready", { kubeconfig, ...options }), { kind: "InvalidInput" });
    }
  });

  it("a signal ends each of them with its reason, whenever it comes", async (test) => {
    const { kubeconfig } = await stage(test);
    for (const signal of [AbortSignal.abort("why"), AbortSignal.timeout(1), AbortSignal.timeout(3000)]) {
      const options = { kubeconfig, signal };
      const isReason = (error) => error === signal.reason;
      const cached = async () => {
        const maps = await cache("cm", options);
        await until(() => signal.aborted);
        maps.fresh();
      };
      const calls = [Array.fromAsync(watch("cm", options)), waitUntil("cm", "create", options), cached()];
      await Promise.all(calls.map((call) => assert.rejects(call, isReason)));
    }
  });

  it("bad input and refusals are errors that name the cause", async (test) => {
    const { kubeconfig } = await stage(test);
    for (const [kind, options, message] of [
      ["pdos", {}, /pdos/],
      [7, {}, /must be a name/],
      ["cm", { labelSelecter: "a" }, /labelSelecter/],
      ["cm", { labelSelector: "a b c" }, /a b c/],
      ["cm", { namespace: "" }, /namespace/],
      ["cm", { namespace: "a", allNamespaces: true }, /not both/],
      ["cm", { maxStaleness: 30 }, /5s or more/],
      ["cm", { maxStaleness: Number.NaN }, /maxStaleness/],
      ["cm", { giveUpAfter: -1 }, /giveUpAfter/],
      ["cm", { labelSelector: () => "a" }, /labelSelector/],
      ["cm", { name: null }, /name cannot be null/],
      ["cm", { syncTimeout: 0 }, /syncTimeout/],
      ["cm", { context: "none" }, /none/],
    ]) {
      await assert.rejects(cache(kind, { kubeconfig, ...options }), { name: "VigilError", message });
    }
    await assert.rejects(waitUntil("cm", "redy", { kubeconfig }), { kind: "InvalidInput", message: /redy/ });
    await assert.rejects(waitUntil("cm", "create", { kubeconfig, metadataOnly: true }), /metadataOnly/);
    const powerless = await stage(test, { token: process.env.POWERLESS_TOKEN });
    await assert.rejects(Array.fromAsync(watch("cm", { kubeconfig: powerless.kubeconfig })), { statusCode: 403 });
  });

  it("options that would be lost, and events that never come, are refused", () => {
    for (const options of [Object.create({ name: "a" }), new Map([["name", "a"]]), Promise.resolve({}), AbortSignal.abort()]) {
      assert.throws(() => watch("cm", options), { kind: "InvalidInput", message: /plain object/ });
    }
    assert.throws(() => watch("cm").on("add", () => {}), { kind: "InvalidInput" });
  });

  it("leaving a loop closes the watch while an event is awaited", async (test) => {
    const configMaps = watch("cm", { kubeconfig: (await stage(test)).kubeconfig });
    const events = configMaps[Symbol.asyncIterator]();
    await events.next();
    const awaited = events.next();
    await events.return();
    assert.deepEqual([(await awaited).done, configMaps.health().state], [true, "ended"]);
  });

  it("a message spells an option as JavaScript does", async (test) => {
    const { kubeconfig } = await stage(test);
    await assert.rejects(cache("cm", { kubeconfig, auditInterval: 30 }), { message: /^auditInterval must be 1s or more/ });
    const configMaps = watch("cm", { kubeconfig, maxStaleness: 30 });
    await assert.rejects(Array.fromAsync(configMaps), { name: "VigilError", message: /^maxStaleness must be 5s or more/ });
    assert.match(configMaps.health().lastError.message, /^maxStaleness/);
    assert.throws(() => watch("cm", { max_staleness: 5000 }), { kind: "InvalidInput", message: /expected one of .*maxStaleness/ });
  });

  it("an outage at the start is waited out, up to the timeout", async (test) => {
    const { kubeconfig, link, create } = await stage(test);
    await create("a");
    link.cut();
    const patient = waitUntil("cm", "create", { kubeconfig });
    await assert.rejects(cache("cm", { kubeconfig, syncTimeout: 4000 }), { kind: "Timeout", message: /^timed out after 4s, looking up the kind: .*127.0.0.1/ });
    await assert.rejects(Array.fromAsync(watch("cm", { kubeconfig, giveUpAfter: 300 })), { kind: "GaveUp" });
    for (const [condition, options] of [["redy", {}], ["create", { failOn: "redy" }], ["create", { timeout: "2000" }], ["create", { timeout: -1 }]]) {
      await assert.rejects(waitUntil("cm", condition, { kubeconfig, ...options }), { kind: "InvalidInput" });
    }
    link.heal();
    assert.equal((await patient).length, 1);
  });

  it("a server that never answers the lookup of the kind cannot outlast a timeout", async (test) => {
    const { kubeconfig, link } = await stage(test);
    link.mute();
    const silence = { kind: "Timeout", message: /^timed out after 2s, looking up the kind: no answer from/ };
    await assert.rejects(waitUntil("cm", "create", { kubeconfig, timeout: 2000 }), silence);
    await assert.rejects(cache("cm", { kubeconfig, syncTimeout: 2000 }), silence);
  });

  it("a credential plugin cannot outlast a timeout", async (test) => {
    const { config, kubeconfig } = await stage(test);
    const exec = { apiVersion: "client.authentication.k8s.io/v1beta1", command: "sleep", args: ["5"] };
    config.users[0] = { name: config.users[0].name, exec };
    writeFileSync(kubeconfig, config.exportConfig());
    const waited = waitUntil("cm", "create", { kubeconfig, timeout: 200 });
    await assert.rejects(waited, { kind: "Timeout", message: /^timed out after 200ms, .* credential plugin/ });
  });

  it("a read names a namespace if, and only if, the kind has one", async (test) => {
    const { kubeconfig, namespace } = await stage(test);
    const caches = [cache("ns", { kubeconfig }), cache("cm", { kubeconfig, allNamespaces: true, name: "none" })];
    const [namespaces, maps] = await Promise.all(caches);
    test.after(() => [namespaces, maps].forEach((each) => each.close()));
    assert.equal(namespaces.get("", namespace).metadata.name, namespace);
    assert.throws(() => namespaces.get(namespace, namespace), { kind: "InvalidInput", message: /has no namespace/ });
    assert.throws(() => maps.get("", "none"), { kind: "InvalidInput", message: /has a namespace/ });
    assert.throws(() => maps.list({ labelSelector: { a: 1 } as never }), { kind: "InvalidInput" });
    assert.throws(() => maps.fresh("5" as never), { kind: "InvalidInput", message: /milliseconds/ });
    await assert.rejects(maps.catchUp("5" as never), { kind: "InvalidInput", message: /milliseconds/ });
    assert.throws(() => watch("cm", { signal: "x" as never }), { kind: "InvalidInput", message: /AbortSignal/ });
  });

  it("a cache that gives up says so", async (test) => {
    const { kubeconfig, link } = await stage(test);
    const maps = await cache("cm", { kubeconfig, maxStaleness: 5000, giveUpAfter: 15000 });
    link.cut();
    assert.equal((await once(maps, "error"))[0].kind, "GaveUp");
  });

  it("each call finds its cluster anew, in a worker by the worker's variables", async (test) => {
    const [first, second] = [await stage(test), await stage(test)];
    await second.create("a");
    const open = await cache("cm", { kubeconfig: first.kubeconfig });
    copyFileSync(second.kubeconfig, first.kubeconfig);
    const found = await waitUntil("cm", "create", { kubeconfig: first.kubeconfig, timeout: 0 }).finally(() => open.close());
    assert.equal(found[0].metadata.namespace, second.namespace);

    const script = `require(${JSON.stringify(createRequire(import.meta.url).resolve("kube-vigil"))})
      .waitUntil("cm", "create", { name: "a", timeout: 0 })
      .then(([object]) => require("node:worker_threads").parentPort.postMessage(object.metadata.namespace))`;
    const worker = new Worker(script, { eval: true, env: { ...process.env, KUBECONFIG: second.kubeconfig } });
    assert.deepEqual(await once(worker, "message"), [second.namespace]);
  });

  it("a worker has errors of its own class, and its end harms no cache that shares its connection", async (test) => {
    const { kubeconfig, create } = await stage(test);
    const script = `const { cache, VigilError } = require(${JSON.stringify(createRequire(import.meta.url).resolve("kube-vigil"))});
      const { parentPort, workerData } = require("node:worker_threads");
      cache("cm", workerData).then((maps) => maps.catchUp(-1)).catch((error) => parentPort.postMessage(error instanceof VigilError))`;
    const worker = new Worker(script, { eval: true, workerData: { kubeconfig } });
    assert.deepEqual(await once(worker, "message"), [true]);
    const maps = await cache("cm", { kubeconfig });
    await worker.terminate();
    await create("a");
    await maps.catchUp();
    assert.equal(maps.size, 1);
    maps.close();
    assert.throws(() => maps.size, VigilError);
  });

  it("from CommonJS, an open cache keeps the process alive and a closed one does not", async (test) => {
    const { kubeconfig } = await stage(test);
    const script = `require("kube-vigil").cache("cm").then((maps) => {
      setTimeout(() => { console.log("alive"); maps.close(); }, 1000).unref();
    })`;
    const env = { ...process.env, KUBECONFIG: kubeconfig };
    const { stdout } = await promisify(execFile)(process.execPath, ["--input-type=commonjs", "-e", script], { env });
    assert.equal(stdout, "alive\n");
  });
});
