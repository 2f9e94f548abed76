// kubernetes-fluent-client peer: Watch with its default config.
import { K8s, WatchEvent, kind } from "kubernetes-fluent-client";
import { type Reported, logError, namespace, report, resource, stats, synced } from "./report.ts";

const objects = Number(process.env.PEER_OBJECTS);
const kinds = { configmaps: kind.ConfigMap, pods: kind.Pod, secrets: kind.Secret };
const watcher = K8s(kinds[resource])
  .InNamespace(namespace)
  .Watch((obj: Reported, phase: string): void => {
    // ERROR statuses other than 410 reach the callback too.
    if (phase !== "ADDED" && phase !== "MODIFIED" && phase !== "DELETED") {
      return logError(phase, JSON.stringify(obj));
    }
    report(phase, obj);
    if (stats.events === objects) synced(objects);
  });
const troubles = ["NETWORK_ERROR", "DATA_ERROR", "LIST_ERROR", "WATCH_ERROR", "OLD_RESOURCE_VERSION", "GIVE_UP", "ABORT"] as const;
for (const name of troubles) {
  watcher.events.on(WatchEvent[name], (err: unknown) => logError(WatchEvent[name], err));
}
await watcher.start();
