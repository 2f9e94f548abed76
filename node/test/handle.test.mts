import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { text } from "node:stream/consumers";
import { describe, it } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { handle } from "kube-vigil";
import { run, stage, summarize, until } from "./stage.mts";

const into = (log) => (change) => log.push(summarize(change.type, change.object));

describe("handle", { concurrency: true }, () => {
  it("it retries a call that throws, while other objects go on", async (test) => {
    const { kubeconfig, create } = await stage(test);
    for (const name of ["failing", "slow", "quick"]) await create(name);
    const [log, failures, quick] = [[], [], Promise.withResolvers()];
    const handler = async (change) => {
      const { name } = change.object.metadata;
      if (name === "failing" && failures.length < 2) throw new Error("not yet");
      if (name === "slow") await quick.promise;
      into(log)(change);
      if (name === "failing") quick.resolve();
    };
    const handling = await handle("cm", handler, { kubeconfig, concurrency: 2 });
    handling.on("failure", (error, change) => failures.push(`${error.message} ${change.object.metadata.name}`));
    await once(handling, "synced");
    assert.deepEqual([handling.isLeader, handling.health().synced], [true, true]);
    await handling.close();
    assert.deepEqual([log, failures], [["ADDED quick", "ADDED failing", "ADDED slow"], ["not yet failing", "not yet failing"]]);
    assert.deepEqual([handling.isLeader, handling.health().state], [false, "ended"]);
  });

  it("with a checkpoint, a restart gets just what it has missed", async (test) => {
    const { kubeconfig, create, set, remove } = await stage(test);
    for (const name of ["changed", "gone", "same"]) await create(name);
    const session = async () => {
      const log = [];
      const handling = await handle("cm", into(log), { kubeconfig, checkpoint: `${kubeconfig}.state` });
      await once(handling, "synced");
      await handling.close();
      return log;
    };
    assert.equal((await session()).length, 3);
    await set("changed", "second");
    await remove("gone");
    assert.deepEqual(await session(), ["MODIFIED changed", "DELETED gone"]);
  });

  it("a close waits for the running call, and tells of the events that it drops", async (test) => {
    const { kubeconfig, create } = await stage(test);
    for (const name of ["a", "b"]) await create(name);
    const [log, running] = [[], Promise.withResolvers()];
    const handling = await handle("cm", (change) => (running.resolve(), sleep(500, change).then(into(log))), { kubeconfig });
    await running.promise;
    await until(() => handling.health().objects === 2);
    await assert.rejects(handling.close(), { kind: "Unfinished" });
    assert.deepEqual(log, ["ADDED a"]);
  });

  it("only the leader makes calls, and a standby takes over", async (test) => {
    const { kubeconfig, create } = await stage(test);
    const [ofFirst, ofSecond, options] = [[], [], { kubeconfig, leaderElect: "handlers" }];
    const first = await handle("cm", into(ofFirst), options);
    await once(first, "synced");
    const second = await handle("cm", into(ofSecond), options);
    await create("a");
    await until(() => ofFirst.length > 0);
    assert.deepEqual([first.isLeader, second.isLeader, ofSecond], [true, false, []]);
    await first.close();
    await create("b");
    await until(() => ofSecond.includes("ADDED b"));
    assert.deepEqual([second.isLeader, second.health().state === "ended", ofFirst], [true, false, ["ADDED a"]]);
    await second.close();
  });

  it("the end of a term aborts a call, and the next for that object waits until it has returned", async (test) => {
    const { kubeconfig, link, create } = await stage(test);
    await create("a");
    const [log, release] = [[], Promise.withResolvers()];
    const handler = async ({ object }, { signal }) => {
      if (log.push(object.metadata.name) > 1) return;
      await once(signal, "abort");
      log.push("aborted");
      await release.promise;
      log.push("returned");
    };
    const handling = await handle("cm", handler, { kubeconfig, leaderElect: "handlers", concurrency: 2 });
    await until(() => log.length > 0);
    link.cut();
    await until(() => log.includes("aborted"));
    assert.equal(handling.isLeader, false);
    await create("b");
    link.heal();
    await until(() => log.includes("b"));
    release.resolve();
    await until(() => log.length === 5);
    await handling.close();
    assert.deepEqual(log, ["a", "aborted", "b", "returned", "a"]);
  });

  it("a leader that was paused starts no call once its term is over", { skip: process.platform !== "linux" }, async (test) => {
    const { kubeconfig, create } = await stage(test);
    for (const name of "abcdefgh") await create(name);
    const script = `import { handle } from "kube-vigil";
      let calls = 0;
      const handling = await handle("cm", () => {
        if (!handling.isLeader) console.log("a call with no term");
        if (++calls === 3) process.kill(process.pid, "SIGSTOP");
      }, { leaderElect: "handlers", concurrency: 8 });
      handling.once("synced", () => handling.close());
      console.log(process.pid);`;
    const leader = spawn(process.execPath, ["--input-type=module", "-e", script], { env: { ...process.env, KUBECONFIG: kubeconfig } });
    test.after(() => leader.kill("SIGKILL"));
    const output = text(leader.stdout);
    await until(() => readFileSync(`/proc/${leader.pid}/stat`, "utf8").includes(") T "));
    await sleep(13_000);
    leader.kill("SIGCONT");
    assert.equal(await output, `${leader.pid}\n`);
  });

  it("the signal aborts the calls, and the Lease is kept until they have returned", async (test) => {
    const { kubeconfig, create } = await stage(test);
    await create("a");
    const [log, stop, options] = [[], new AbortController(), { kubeconfig, leaderElect: "handlers" }];
    const handler = async (_, { signal }) => {
      log.push("first");
      await once(signal, "abort");
      await sleep(4000);
      log.push("returned");
    };
    await handle("cm", handler, { ...options, signal: stop.signal });
    await until(() => log.length > 0);
    const second = await handle("cm", () => log.push("second"), options);
    stop.abort();
    await until(() => log.includes("second"));
    await second.close();
    assert.deepEqual(log, ["first", "returned", "second"]);
    await assert.rejects(handle("cm", handler, { kubeconfig, signal: AbortSignal.abort("why") }), (error) => error === "why");
  });

  it("a call of a past term keeps its place and holds up a close, and live follows stale", async (test) => {
    const { kubeconfig, link, create } = await stage(test);
    for (const name of ["a", "b"]) await create(name);
    const [log, release] = [[], Promise.withResolvers()];
    const handler = ({ object }) => log.push(object.metadata.name) && release.promise;
    const handling = await handle("cm", handler, { kubeconfig, leaderElect: "handlers", maxStaleness: 5000 });
    await until(() => log.length > 0);
    link.cut();
    await once(handling, "stale");
    await until(() => !handling.isLeader);
    link.heal();
    await once(handling, "live");
    await until(() => handling.isLeader && handling.health().synced);
    await sleep(500);
    const closed = handling.close().then(() => log.push("closed"));
    await sleep(1000);
    log.push("released");
    release.resolve();
    await closed;
    assert.deepEqual(log, ["a", "released", "closed"]);
  });

  it("a refusal is an error, bad input is refused, and a closed handler lets the process end", async (test) => {
    const [{ kubeconfig }, powerless] = [await stage(test), await stage(test, { token: process.env.POWERLESS_TOKEN })];
    const refused = await handle("cm", () => {}, { kubeconfig: powerless.kubeconfig });
    assert.equal((await once(refused, "error"))[0].statusCode, 403);
    await assert.rejects(handle("cm", () => {}, { kubeconfig, concurrency: 0 }), { kind: "InvalidInput" });
    for (const handler of [{}, function* () {}]) await assert.rejects(handle("cm", handler, { kubeconfig }), { kind: "InvalidInput" });
    const script = `import { handle } from "kube-vigil";
      const handling = await handle("cm", () => {}, { leaderElect: "handlers" });
      handling.on("synced", () => handling.close().then(() => console.log("closed")));`;
    assert.deepEqual(await run(script, { KUBECONFIG: kubeconfig }), { code: 0, stdout: "closed\n", stderr: "" });
  });
});
