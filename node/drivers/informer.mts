// The client-node peer with kube-vigil's informer, for the fault comparison and the benchmark.
import { CoreV1Api, KubeConfig, type KubernetesObject, makeInformer } from "kube-vigil/client-node";
import { logError, namespace, report, resource, stats, synced } from "../../peers/node/report.ts";

const config = new KubeConfig();
config.loadFromDefault();
const path = `/api/v1/namespaces/${namespace}/${resource}`;
const api = config.makeApiClient(CoreV1Api);
const lists = {
  configmaps: () => api.listNamespacedConfigMap({ namespace }),
  pods: () => api.listNamespacedPod({ namespace }),
  secrets: () => api.listNamespacedSecret({ namespace }),
};
const informer = makeInformer<KubernetesObject>(config, path, lists[resource]);
informer.on("add", (object) => report("ADDED", object));
informer.on("update", (object) => report("MODIFIED", object));
informer.on("delete", (object) => report("DELETED", object));
informer.on("error", (error: unknown) => {
  logError("error", error);
  setTimeout(() => informer.start(), 5000);
});
await informer.start();
synced(stats.events);
