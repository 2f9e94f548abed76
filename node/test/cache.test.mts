import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { describe, it } from "node:test";
import { cache } from "kube-vigil";
import { run, stage, until } from "./stage.mts";

describe("a cache's events, indexes and reads", { concurrency: true }, () => {
  it("listeners get what exists and then each change, and never find the cache behind", async (test) => {
    const { kubeconfig, namespace, create, set, remove } = await stage(test);
    await create("a");
    const [maps, log] = [await cache("cm", { kubeconfig }), []];
    maps.removeAllListeners();
    const read = () => maps.get(namespace, "a")?.data.value;
    maps.on("update", (object, old) => log.push(`${old.data.value} to ${object.data.value}, reads ${read()}`));
    maps.on("delete", (object) => log.push(`delete ${object.data.value}, reads ${read()}`));
    maps.on("add", (object) => log.push(`add ${object.data.value}`));
    await set("a", "second");
    await until(() => log.length === 2);
    await remove("a");
    await until(() => log.length === 3);
    assert.throws(() => maps.on("added", () => {}), { kind: "InvalidInput", message: /add, update, delete/ });
    maps.close();
    assert.deepEqual(log, ["add first", "first to second, reads second", "delete second, reads undefined"]);
  });

  it("its namespaces can change", async (test) => {
    const [one, other] = [await stage(test), await stage(test)];
    await Promise.all([one.create("a"), other.create("b")]);
    const { kubeconfig } = one;
    const [maps, log] = [await cache("cm", { kubeconfig, namespaces: [one.namespace] }), []];
    for (const event of ["add", "delete"]) maps.on(event, (object) => log.push(`${event} ${object.metadata.name}`));
    await until(() => log.length === 1);
    maps.setNamespaces([other.namespace]);
    assert.throws(() => maps.get(one.namespace, "a"), { kind: "InvalidInput" });
    await maps.catchUp();
    await until(() => log.length >= 3);
    assert.deepEqual([log, maps.list().length], [["add a", "delete a", "add b"], 1]);
    assert.throws(() => maps.setNamespaces(["No Name"]), { kind: "InvalidInput" });
    maps.close();
    await assert.rejects(cache("cm", { kubeconfig, namespace: "a", namespaceSelector: "b" }), { message: /namespace or namespaceSelector/ });
  });

  it("an index follows the objects, and is checked as any read", async (test) => {
    const { kubeconfig, create, set } = await stage(test);
    await create("a", { app: "web", tier: "front" });
    await create("b");
    const maps = await cache("cm", { kubeconfig, indexes: { value: "{.data.value}", label: "{.metadata.labels.*}" } });
    const names = (...key) => maps.byIndex(...key).map((it) => it.metadata.name).sort();
    assert.deepEqual([names("value", "first"), names("label", "front"), names("label", "none")], [["a", "b"], ["a"], []]);
    await set("b", "second");
    await maps.catchUp();
    assert.deepEqual([names("value", "first"), names("value", "second")], [["a"], ["b"]]);
    assert.throws(() => names("other", "x"), { kind: "InvalidInput", message: /no index "other"/ });
    maps.close();
    assert.throws(() => names("value", "first"), { kind: "Closed" });
    assert.equal(maps.lastKnown().byIndex("value", "first").length, 1);
    await assert.rejects(cache("cm", { kubeconfig, indexes: { bad: "{.a[" } }), { kind: "InvalidInput", message: /index "bad"/ });
    await assert.rejects(cache("cm", { kubeconfig, metadataOnly: true, indexes: { value: "{.data.value}" } }), /drop metadataOnly/);
  });

  it("an unchanged object is parsed once, and no reader can change it for the next", async (test) => {
    const { kubeconfig, namespace, create, set } = await stage(test);
    for (const name of ["same", "changing"]) await create(name);
    const maps = await cache("cm", { kubeconfig });
    const same = maps.get(namespace, "same");
    assert.throws(() => (same.data.value = "mine"), TypeError);
    for (let value = 0; value < 40; value++) {
      await set("changing", String(value));
      await until(() => maps.get(namespace, "changing").data.value === String(value));
    }
    assert.ok(maps.list().includes(same) && maps.lastKnown().get(namespace, "same") === same);
    maps.close();
  });

  it("a close releases the connection while the program still holds the cache", async (test) => {
    const { kubeconfig, link } = await stage(test);
    const closed = [];
    while (closed.length < 20) {
      closed.push(await cache("cm", { kubeconfig }));
      closed.at(-1).close();
    }
    await until(() => link.sockets.size === 0);
    assert.equal(closed[0].lastKnown().size, 0);
  });

  it("a listener that throws, and an error with no listener, end the process", async (test) => {
    const { kubeconfig, link, create } = await stage(test);
    await create("a");
    const start = `import { cache } from "kube-vigil"; const maps = await cache("cm", { maxStaleness: 5000, giveUpAfter: 15000 });`;
    const thrown = await run(`${start} maps.on("add", () => { throw new Error("mine"); });`, { KUBECONFIG: kubeconfig });
    assert.deepEqual([thrown.code, thrown.stderr.includes("Error: mine")], [1, true]);
    const deaf = run(`${start} (await import("node:fs")).rmSync(process.env.KUBECONFIG);`, { KUBECONFIG: kubeconfig });
    await until(() => !existsSync(kubeconfig));
    link.cut();
    const { code, stderr } = await deaf;
    assert.deepEqual([code, stderr.includes("GaveUp")], [1, true]);
  });
});
