// A drop-in's session, with the cluster and the credentials that its original would use. The program may renew those.
import { randomUUID } from "node:crypto";
import type { RequestOptions } from "node:https";
import { invalid } from "./error.js";
import { type Collection, type DropInOptions, type Listener, Session } from "./session.js";

/** What is used of client-node's class, in any of its releases. */
export interface KubeConfig {
  getCurrentCluster(): { server: string; skipTLSVerify?: boolean; tlsServerName?: string; proxyUrl?: string } | null;
  getCurrentUser(): { username?: string; password?: string } | null;
  applyToHTTPSOptions(options: RequestOptions): Promise<void>;
}

/** The program's own KubeConfig, or a function that loads one anew. */
export type Origin = KubeConfig | (() => KubeConfig);

const RENEWAL_INTERVAL = 60_000;

/** Sessions with the same kubeconfig share its renewals, so each origin must give another. */
const identities = new WeakMap<Origin, string>();

export async function connect(origin: Origin, collection: Collection, options: DropInOptions, listener: Listener): Promise<Session> {
  const session = new Session("dropIn", collection, { ...options, kubeconfigText: await kubeconfigOf(origin) }, (...news) => {
    if (news[0] === "notice" && news[1].error) renew();
    listener(...news);
  });
  // If this fails, the old credentials stay, and the watch tells when the server refuses them.
  const renew = (): void => void kubeconfigOf(origin).then((text) => session.native.renew(text), () => {});
  if (!session.closed.aborted) {
    const timer = setInterval(renew, RENEWAL_INTERVAL).unref();
    session.closed.addEventListener("abort", () => clearInterval(timer));
  }
  return session;
}

/** client-node itself works the credentials out, so its plugins and custom authenticators all count. */
async function kubeconfigOf(origin: Origin): Promise<string> {
  const config = typeof origin === "function" ? origin() : origin;
  const [cluster, request] = [config.getCurrentCluster(), {} as RequestOptions];
  if (!cluster) throw new Error("No currently active cluster");
  await config.applyToHTTPSOptions(request);
  const { authorization, "impersonate-user": as, ...others } = Object.fromEntries(new Headers(request.headers as Record<string, string>));
  const token = authorization && /^Bearer (.*)/i.exec(authorization)?.[1];
  // Going on without one of these would watch as another user.
  const lost = Object.keys(others)[0] ?? (request.pfx && "a PFX") ?? (authorization && !token ? "a scheme other than Bearer" : undefined);
  if (lost) throw invalid(`the KubeConfig authenticates by ${lost}, which kube-vigil cannot send`);
  const { username, password } = token ? {} : (config.getCurrentUser() ?? {});
  if (!identities.has(origin)) identities.set(origin, randomUUID());
  const ours = {
    server: cluster.server,
    // client-node lets skipTLSVerify win, where kubectl refuses to have both.
    "certificate-authority-data": cluster.skipTLSVerify ? undefined : base64(request.ca),
    "insecure-skip-tls-verify": cluster.skipTLSVerify,
    "tls-server-name": cluster.tlsServerName,
    "proxy-url": cluster.proxyUrl,
  };
  const user = { token, username, password, as, "client-certificate-data": base64(request.cert), "client-key-data": base64(request.key) };
  const context = identities.get(origin);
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
