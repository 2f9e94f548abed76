import assert from "node:assert/strict";
import { once } from "node:events";
import { describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { WatchEvent, Watcher } from "kube-vigil/fluent";
import { kind } from "kubernetes-fluent-client";
import { stage, summarize, until } from "./stage.mts";

const original = process.env.KUBECONFIG;

// A Watcher reads KUBECONFIG as it starts, so these run one at a time.
async function stageAsDefault(test, options) {
  const staged = await stage(test, options);
  process.env.KUBECONFIG = staged.kubeconfig;
  test.after(() => (process.env.KUBECONFIG = original));
  return staged;
}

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

  it("an object that the callback threw on comes again, in its newest state", async (test) => {
    const { namespace, create, set } = await stageAsDefault(test);
    await create("a");
    const calls = [];
    const callback = (object, phase) => {
      calls.push(`${phase} ${object.data.value}`);
      if (calls.filter((call) => call.endsWith("second")).length < 2) throw new Error("not yet");
    };
    const watcher = new Watcher(kind.ConfigMap, { namespace, name: "a" }, callback, { resyncDelaySec: 0.1 });
    const taken = once(watcher.events, WatchEvent.DATA);
    await watcher.start();
    await set("a", "second");
    await taken;
    await sleep(300);
    watcher.close();
    assert.deepEqual(calls.filter((call) => call !== "ADDED first"), ["ADDED second", "ADDED second"]);
  });

  it("a successor waits for the deletion that the callback threw on, and a stuck callback shows as lag", async (test) => {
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
    await create("a");
    await create("b");
    await until(() => taken.includes("ADDED b"));
    await sleep(600);
    assert.ok(watcher.health().consumerLagSeconds >= 0.5);
    isFailing = false;
    await until(() => taken.length === 4);
    assert.deepEqual(taken, ["ADDED a", "ADDED b", "DELETED a", "ADDED a"]);
    await create("stuck");
    await until(() => watcher.health().consumerLagSeconds > 1);
    watcher.close();
  });

  it("it gives up on a refusal, and on a label that is none", async (test) => {
    const { namespace } = await stageAsDefault(test, { token: process.env.POWERLESS_TOKEN });
    const watcher = new Watcher(kind.Secret, { namespace }, () => {});
    const gaveUp = once(watcher.events, WatchEvent.GIVE_UP);
    await assert.rejects(watcher.start(), { statusCode: 403 });
    assert.equal((await gaveUp)[0].statusCode, 403);
    await assert.rejects(new Watcher(kind.Pod, { labels: { a: "b,c" } }, () => {}).start(), /not a label/);
    await assert.rejects(new Watcher(kind.Pod, { labelSelector: "a" }, () => {}).start(), /labelSelector/);
  });
});
