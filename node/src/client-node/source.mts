// Reads client-node's ways of naming a cluster and a collection.
import { invalid } from "../error.js";
import type { DropInOptions, Kind } from "../session.js";

/** What is used of @kubernetes/client-node's `KubeConfig`. */
export interface KubeConfig {
  exportConfig(): string;
  getCurrentCluster(): object | null;
}

interface Exported {
  clusters: { cluster: Record<string, unknown> }[];
  users: { user: { "auth-provider"?: { name?: string; config?: { tokenFile?: string } }; tokenFile?: string } }[];
}

const COLLECTION = /^\/(?:api\/(v[^/]+)|apis\/([^/]+\/[^/]+))(?:\/watch)?(?:\/namespaces\/([^/?]+))?\/([^/?]+)\/?$/;

export function sourceOf(config: KubeConfig, path: string): [Kind, DropInOptions] {
  const [, core, grouped, namespace, plural] = COLLECTION.exec(path) ?? [];
  const apiVersion = core ?? grouped;
  if (!apiVersion || !plural) {
    throw invalid(`${JSON.stringify(path)} is not the path of a collection, such as /api/v1/namespaces/default/pods`);
  }
  return [{ apiVersion, plural }, { kubeconfigText: kubeconfigOf(config), namespace, allNamespaces: !namespace }];
}

function kubeconfigOf(config: KubeConfig): string {
  if (!config.getCurrentCluster()) throw invalid("the KubeConfig has no current cluster");
  // Going on without one would watch as another user.
  if ((config as { custom_authenticators?: unknown[] }).custom_authenticators?.length) {
    throw invalid("the KubeConfig has a custom authenticator, which kube-vigil cannot call; use an exec plugin");
  }
  const exported: Exported = JSON.parse(config.exportConfig());
  for (const { user } of exported.users) {
    // This is how loadFromCluster() names the service account's token.
    const tokenFile = user["auth-provider"]?.config?.tokenFile;
    if (tokenFile) Object.assign(user, { tokenFile, "auth-provider": undefined });
  }
  for (const { cluster } of exported.clusters) {
    // client-node lets skipTLSVerify win, where kubectl refuses to have both.
    if (cluster["insecure-skip-tls-verify"]) {
      Object.assign(cluster, { "certificate-authority": undefined, "certificate-authority-data": undefined });
    }
  }
  return JSON.stringify(exported);
}
