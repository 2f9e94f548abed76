// For the benchmark: prints how many microseconds a repeated `list()` takes, in the informer of the package that is named.
import { namespace } from "../../peers/node/report.ts";

const CALLS = 1000;

const k8s: typeof import("@kubernetes/client-node") = await import(process.env.PEER_PACKAGE ?? "");
const config = new k8s.KubeConfig();
config.loadFromDefault();
const api = config.makeApiClient(k8s.CoreV1Api);
const informer = k8s.makeInformer(config, `/api/v1/namespaces/${namespace}/pods`, () => api.listNamespacedPod({ namespace }));
await informer.start();

for (const calls of [1, CALLS]) {
  const start = performance.now();
  for (let call = 0; call < calls; call++) informer.list();
  console.log((1000 * (performance.now() - start)) / calls);
}
console.log(`synced ${informer.list().length}`);
