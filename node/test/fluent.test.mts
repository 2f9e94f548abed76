// Where the drop-in for kubernetes-fluent-client differs from the original.
import assert from "node:assert/strict";
import { once } from "node:events";
import { describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { K8s, WatchEvent, Watcher, kind } from "kube-vigil/fluent";
import { stageAsDefault, summarize, until } from "./stage.mts";

describe("kube-vigil/fluent", () => {
  it("it awaits its callback, tells of an outage, and gives a deleted object whole", async (test) => {
    const { namespace, path, link, create, remove } = await stageAsDefault(test);
    await create("a", { app: "web" });
    await create("unlabelled");
    const [log, events] = [[], new Map()];
    const callback = async (object, phase) => {
      await sleep(50);
      log.push(`${summarize(phase, object)} ${object.data.value}`);
    };
    const watcher = new Watcher(kind.ConfigMap, { namespace, labels: { app: "" } }, callback, { lastSeenLimitSeconds: 1 });
    for (const event of Object.values(WatchEvent)) watcher.events.on(event, (first) => events.set(event, first));
    const controller = await watcher.start();
    assert.deepEqual(log, ["ADDED a first"]);
    link.cut();
    await remove("a");
    await once(watcher.events, WatchEvent.STALE);
    link.heal();
    await until(() => log.length === 2 && events.has("live"));
    controller.abort();
    assert.deepEqual([log[1], events.get("connect"), events.get("list").items.length], ["DELETED a first", path, 1]);
    const missing = ["data", "network_error", "reconnect", "inc_resync_failure_count", "abort"].filter((it) => !events.has(it));
    assert.deepEqual(missing, []);
  });

  it("calls for one object never overlap, and few of the first list run at once", async (test) => {
    const { namespace, create, set } = await stageAsDefault(test);
    for (let number = 0; number < 12; number++) await create(`n${number}`);
    const [running, values] = [new Set(), []];
    let most = 0;
    const callback = async ({ metadata: { name }, data }) => {
      assert.ok(!running.has(name));
      most = Math.max(most, running.add(name).size);
      await sleep(data.value === "1" ? 500 : 100);
      running.delete(name);
      if (name === "n0") values.push(data.value);
    };
    const watcher = K8s(kind.ConfigMap).InNamespace(namespace).Watch(callback);
    watcher.events.on(WatchEvent.DATA_ERROR, assert.ifError);
    await watcher.start();
    for (const value of "123") await set("n0", value);
    await until(() => values.length === 4);
    setTimeout(watcher.close, 0);
    assert.deepEqual([most, values], [8, ["first", "1", "2", "3"]]);
  });

  it("it takes the older options", async (test) => {
    const { namespace, link, create, remove } = await stageAsDefault(test);
    await create("before");
    const { resourceVersion } = (await create("gone")).metadata;
    await remove("gone");
    const calls = [];
    const config = { resourceVersion, retryMax: 2, retryDelaySec: 0.2, useHTTP2: true };
    const watcher = K8s(kind.ConfigMap).InNamespace(namespace).Watch((object, phase) => calls.push(summarize(phase, object)), config);
    await watcher.start();
    await until(() => calls.length > 0);
    const attempts = [];
    watcher.events.on(WatchEvent.RECONNECT, (attempt) => attempts.push(attempt));
    link.cut();
    await once(watcher.events, WatchEvent.GIVE_UP);
    assert.deepEqual([calls, attempts], [["DELETED gone"], [1, 2]]);
  });

  it("a limit on retries brings the original's delay between them", async (test) => {
    const { namespace, link } = await stageAsDefault(test);
    const watcher = K8s(kind.ConfigMap).InNamespace(namespace).Watch(() => {}, { resyncFailureMax: 2 });
    await watcher.start();
    const cutAt = performance.now();
    link.cut();
    await once(watcher.events, WatchEvent.GIVE_UP);
    assert.ok(performance.now() - cutAt >= 5000);
  });

  it("a callback that keeps throwing, and one that is stuck, show as lag", async (test) => {
    const { namespace, create, remove } = await stageAsDefault(test);
    await create("a");
    const taken = [];
    let isFailing = true;
    const callback = (object, phase) => {
      if (object.metadata.name === "stuck") return new Promise(() => {});
      if (phase === "DELETED" && isFailing) throw new Error("not yet");
      taken.push(summarize(phase, object));
    };
    const watcher = new Watcher(kind.ConfigMap, { namespace }, callback, { resyncDelaySec: 0.1 });
    await watcher.start();
    await remove("a");
    await create("b");
    await until(() => taken.includes("ADDED b") && watcher.health().consumerLagSeconds >= 0.5);
    isFailing = false;
    await until(() => taken.length === 3 && watcher.health().consumerLagSeconds < 0.5);
    assert.deepEqual(taken, ["ADDED a", "ADDED b", "DELETED a"]);
    await create("stuck");
    await until(() => watcher.health().consumerLagSeconds > 1);
    watcher.close();
  });

  it("a start fails if no request can be made", async (test) => {
    await stageAsDefault(test);
    await assert.rejects(new Watcher(kind.Pod, { labels: { a: "b,c" } }, () => {}).start(), /not a label/);
    await assert.rejects(K8s(kind.Pod).WithLabel("a b c").Watch(() => {}).start(), { kind: "InvalidInput" });
    await assert.rejects(K8s(class Unknown {}).Watch(() => {}).start(), /RegisterKind/);
  });
});
