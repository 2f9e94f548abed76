// The fluent-client peer with kube-vigil's Watcher, for the fault comparison.
import { K8s, WatchEvent, kind } from "kube-vigil/fluent";
import { logError, namespace, report, resource } from "../../peers/node/report.ts";

const kinds = { configmaps: kind.ConfigMap, pods: kind.Pod, secrets: kind.Secret };
const watcher = K8s(kinds[resource]).InNamespace(namespace).Watch(({ metadata }, phase) => report(phase, { metadata }));
for (const event of [WatchEvent.NETWORK_ERROR, WatchEvent.LIST_ERROR, WatchEvent.WATCH_ERROR, WatchEvent.GIVE_UP]) {
  watcher.events.on(event, (error: unknown) => logError(event, error));
}
await watcher.start();
