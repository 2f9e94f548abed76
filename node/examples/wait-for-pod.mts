// Waits until a pod is ready, through resets, silent drops and restores, and says why if it never will be.
//
//     node wait-for-pod.mts NAME
import { VigilError, waitUntil } from "kube-vigil";

const [name] = process.argv.slice(2);
if (!name) {
  console.error("usage: wait-for-pod.mts NAME");
  process.exit(2);
}

try {
  const [pod] = await waitUntil("pods", "ready", { name, timeout: 600_000 });
  console.log(`${name} is ready, at version ${pod?.metadata?.resourceVersion}`);
} catch (error) {
  if (!(error instanceof VigilError)) throw error;
  console.error(error.message);
  process.exitCode = 1;
}
