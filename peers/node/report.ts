// The output that both Node drivers share. On Linux, stdout to a pipe or file is synchronous.
export type Resource = "configmaps" | "pods" | "secrets";

export interface Reported {
  metadata?: { name?: string; uid?: string; resourceVersion?: string };
  status?: { phase?: string };
}

export const [resource, namespace] = process.argv.slice(2) as [Resource, string];
if (!["configmaps", "pods", "secrets"].includes(resource) || !namespace) {
  console.error("usage: <configmaps|pods|secrets> <namespace>");
  process.exit(2);
}
export const quiet = process.env.PEER_QUIET === "1";
export const stats = { events: 0, running: 0 };
const target = Number(process.env.PEER_EVENTS ?? Infinity);
let isSynced = false;
let isDone = false;

function checkDone(): void {
  if (isSynced && !isDone && stats.events >= target) {
    isDone = true;
    console.log("done");
  }
}

export function synced(count: number): void {
  if (!quiet || isSynced) return;
  isSynced = true;
  console.log(`synced ${count}`);
  checkDone();
}

export function report(type: string, obj: Reported): void {
  if (quiet) {
    if (obj.status?.phase === "Running") stats.running++;
    stats.events++;
    checkDone();
    return;
  }
  const { name, uid, resourceVersion } = obj.metadata ?? {};
  console.log(JSON.stringify({ type, object: { metadata: { name, uid, resourceVersion } } }));
}

export function logError(what: string, err: unknown): void {
  const cause = err instanceof Error && err.cause ? ` (${err.cause})` : "";
  console.error(`${what}: ${err}${cause}`);
}

setInterval(() => {}, 2 ** 30); // never exit by choice
