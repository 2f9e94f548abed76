// Open sessions share a connection, and so their probes, as long as they would find the same cluster.
import { statSync } from "node:fs";
import { homedir } from "node:os";
import { delimiter, join } from "node:path";
import { type Connection, addon } from "./native.js";
import { toJson } from "./options.js";

export interface ConnectionSettings {
  kubeconfig?: string;
  kubeconfigText?: string;
  context?: string;
}

const shared = new Map<string, { connection: Promise<Connection>; sessions: number }>();

export function connect(settings: ConnectionSettings, closing: AbortSignal): Promise<Connection> {
  const json = toJson({ ...settings, variables: Object.entries(process.env) });
  const key = toJson([json, process.cwd(), filesOf(settings).map(stamp)]);
  const entry = shared.get(key) ?? { connection: addon.connect(json), sessions: 0 };
  shared.set(key, entry);
  entry.sessions++;
  closing.addEventListener("abort", () => {
    if (--entry.sessions === 0) shared.delete(key);
  });
  return entry.connection;
}

function filesOf({ kubeconfig, kubeconfigText }: ConnectionSettings): string[] {
  if (kubeconfigText) return [];
  if (kubeconfig) return [kubeconfig];
  return process.env.KUBECONFIG ? process.env.KUBECONFIG.split(delimiter) : [join(homedir(), ".kube", "config")];
}

function stamp(file: string): string {
  try {
    const { ino, size, ctimeNs } = statSync(file, { bigint: true });
    return `${ino} ${size} ${ctimeNs}`;
  } catch {
    // The addon says what is wrong with it, if that matters.
    return "";
  }
}
