// @kubernetes/client-node peer: makeInformer, restarted 5 s after 'error' as in its example.
import * as k8s from "@kubernetes/client-node";
import { logError, namespace, quiet, report, resource, synced } from "./report.ts";

const kc = new k8s.KubeConfig();
if (process.env.PEER_IN_CLUSTER === "1") kc.loadFromCluster();
else kc.loadFromDefault();
const api = kc.makeApiClient(k8s.CoreV1Api);
const lists = {
  configmaps: () => api.listNamespacedConfigMap({ namespace }),
  pods: () => api.listNamespacedPod({ namespace }),
  secrets: () => api.listNamespacedSecret({ namespace }),
};

async function list(): Promise<k8s.KubernetesListObject<k8s.KubernetesObject>> {
  const result = await lists[resource]();
  // There is no synced event; the informer fills its cache synchronously once this resolves.
  if (quiet) setImmediate(() => synced(informer.list().length));
  return result;
}

const informer = k8s.makeInformer(kc, `/api/v1/namespaces/${namespace}/${resource}`, list);
informer.on("add", (obj) => report("ADDED", obj));
informer.on("update", (obj) => report("MODIFIED", obj));
informer.on("delete", (obj) => report("DELETED", obj));
informer.on("error", (err: unknown) => {
  logError("error", err);
  setTimeout(() => informer.start(), 5000);
});
await informer.start();
