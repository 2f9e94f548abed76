// Prints the name of each pod that all three entry points have seen. `cargo xtask install-check` runs it in each form of module.
import { type ErrorKind, type KubernetesObject, VigilError, cache } from "kube-vigil";
import * as k8s from "kube-vigil/client-node";
import { K8s, WatchPhase, kind } from "kube-vigil/fluent";

interface Pod extends KubernetesObject {
  spec: { nodeName?: string };
}

const sightings = new Map<string | undefined, number>();

function see(name: string | undefined): void {
  sightings.set(name, (sightings.get(name) ?? 0) + 1);
  if (sightings.get(name) === 3) console.log(name);
}

async function main(): Promise<void> {
  const pods = await cache<Pod>("pods");
  pods.on("add", (pod) => pod.metadata?.finalizers?.length || pod.spec.nodeName || see(pod.metadata?.name));
  // @ts-expect-error The types must be there, and be precise.
  "NoSuchKind" satisfies ErrorKind;

  const config = new k8s.KubeConfig();
  config.loadFromDefault();
  const list = (): Promise<k8s.V1PodList> => config.makeApiClient(k8s.CoreV1Api).listPodForAllNamespaces();
  const informer: k8s.Informer<k8s.V1Pod> & k8s.ObjectCache<k8s.V1Pod> = k8s.makeInformer(config, "/api/v1/pods", list);
  informer.on(k8s.ADD, (pod) => pod.metadata?.creationTimestamp?.getTime() && see(pod.metadata.name));
  await informer.start();

  const inDefault = K8s(kind.Pod).InNamespace("default");
  await inDefault.Watch((pod, phase) => (phase === WatchPhase.Added ? see(pod.metadata?.name) : undefined), { retryMax: 3 }).start();
}

main().catch((error: unknown) => {
  console.error(error instanceof VigilError ? error.kind : "not ours", error);
  process.exit(1);
});
