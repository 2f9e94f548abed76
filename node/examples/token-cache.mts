// Serves a token from a Secret out of memory, and never an old one unknowingly.
//
//     node token-cache.mts SECRET NAMESPACE [MAX_STALENESS_SECONDS]
//
// It stands in for a server: it "handles a request" five times a second, and prints when the answer
// changes. It prints the Secret's version, not the token.
import { type KubernetesObject, VigilError, cache } from "kube-vigil";

interface Secret extends KubernetesObject {
  data?: Record<string, string>;
}

const [name, namespace, seconds = "30"] = process.argv.slice(2);
if (!name || !namespace) {
  console.error("usage: token-cache.mts SECRET NAMESPACE [MAX_STALENESS_SECONDS]");
  process.exit(2);
}

const tokens = await cache<Secret>("secrets", { namespace, maxStaleness: Number(seconds) * 1000 });
tokens.on("stale", (health) => console.error(`stale: ${health.lastError?.message ?? "no proof has come"}`));
tokens.on("live", () => console.error("live again"));

const handleRequest = (): string => {
  try {
    const secret = tokens.get(namespace, name);
    if (!secret) return "there is no such Secret";
    const token = Buffer.from(secret.data?.token ?? "", "base64");
    return `serving a token of ${token.length} bytes from version ${secret.metadata?.resourceVersion}`;
  } catch (error) {
    if (!(error instanceof VigilError)) throw error;
    return `refusing to serve: ${error.kind}`;
  }
};

let last = "";
setInterval(() => {
  const answer = handleRequest();
  if (answer !== last) console.log(answer);
  last = answer;
}, 200);
