// A session with the cluster and the credentials of a KubeConfig, which the program may renew.
import { randomUUID } from "node:crypto";
import type { RequestOptions } from "node:https";
import type { KubeConfig } from "@kubernetes/client-node";
import { invalid } from "../error.js";
import { type DropInOptions, type Listener, Session } from "../session.js";
import type { Source } from "./source.mjs";

const RENEWAL_INTERVAL = 60_000;
/** The watch takes care of these by itself, or they change nothing that it gives. */
const PARAMETERS = "labelSelector fieldSelector resourceVersion timeoutSeconds watch allowWatchBookmarks pretty limit".split(" ");

/** Sessions with the same kubeconfig share its renewals, so each KubeConfig must give another. */
const identities = new WeakMap<KubeConfig, string>();

export async function connect(config: KubeConfig, source: Source, options: DropInOptions, listener: Listener): Promise<Session> {
  const { collection, namespace, name, query } = source;
  const unknown = query.keys().find((parameter) => !PARAMETERS.includes(parameter));
  if (unknown) throw invalid(`kube-vigil does not take the parameter ${unknown}`);
  const [labelSelector, fieldSelector] = [query.get("labelSelector") ?? "", query.get("fieldSelector") ?? ""];
  const selection = { namespace, allNamespaces: !namespace, name, labelSelector, fieldSelector };
  const session = new Session("dropIn", collection, { ...options, ...selection, kubeconfigText: await kubeconfigOf(config) }, (...news) => {
    if (news[0] === "notice" && news[1].error) renew();
    listener(...news);
  });
  // If this fails, the old credentials stay, and the watch tells when the server refuses them.
  const renew = (): void => void kubeconfigOf(config).then((text) => session.native.renew(text), () => {});
  if (!session.closed.aborted) {
    const timer = setInterval(renew, RENEWAL_INTERVAL).unref();
    session.closed.addEventListener("abort", () => clearInterval(timer));
  }
  return session;
}

/** client-node itself works the credentials out, so its plugins and custom authenticators all count. */
async function kubeconfigOf(config: KubeConfig): Promise<string> {
  const [cluster, request] = [config.getCurrentCluster(), {} as RequestOptions];
  if (!cluster) throw new Error("No currently active cluster");
  await config.applyToHTTPSOptions(request);
  const { authorization, "impersonate-user": as, ...others } = Object.fromEntries(new Headers(request.headers as Record<string, string>));
  const token = authorization && /^Bearer (.*)/i.exec(authorization)?.[1];
  // Going on without one of these would watch as another user.
  const lost = Object.keys(others)[0] ?? (request.pfx && "a PFX") ?? (authorization && !token ? "a scheme other than Bearer" : undefined);
  if (lost) throw invalid(`the KubeConfig authenticates by ${lost}, which kube-vigil cannot send`);
  const { username, password } = token ? {} : (config.getCurrentUser() ?? {});
  if (!identities.has(config)) identities.set(config, randomUUID());
  const ours = {
    server: cluster.server,
    // client-node lets skipTLSVerify win, where kubectl refuses to have both.
    "certificate-authority-data": cluster.skipTLSVerify ? undefined : base64(request.ca),
    "insecure-skip-tls-verify": cluster.skipTLSVerify,
    "tls-server-name": cluster.tlsServerName,
    "proxy-url": cluster.proxyUrl,
  };
  const user = { token, username, password, as, "client-certificate-data": base64(request.cert), "client-key-data": base64(request.key) };
  const context = identities.get(config);
  return JSON.stringify({
    clusters: [{ name: "KubeConfig", cluster: ours }],
    users: [{ name: "KubeConfig", user }],
    contexts: [{ name: context, context: { cluster: "KubeConfig", user: "KubeConfig" } }],
    "current-context": context,
  });
}

function base64(pem: unknown): string | undefined {
  return pem ? Buffer.from([pem].flat().join("\n")).toString("base64") : undefined;
}
