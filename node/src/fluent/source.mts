// Reads kubernetes-fluent-client's ways of naming a collection and of tuning a watch.
import { invalid } from "../error.js";
import { refuseUnknown } from "../options.js";
import type { DropInOptions, Kind } from "../session.js";

export type Model = abstract new (...args: never[]) => object;

export interface WatchCfg {
  /** Gives up when this many retries in a row have failed. */
  resyncFailureMax?: number;
  /** The least wait before a retry, of the watch or of a callback that threw. */
  resyncDelaySec?: number;
  /** How often to compare the view with the server. */
  relistIntervalSec?: number;
  /** How old the view may be before it is stale. Less than 5 counts as 5. */
  lastSeenLimitSeconds?: number;
}

export interface Filters {
  kindOverride?: { kind: string; group: string; version?: string; plural?: string };
  fields?: Record<string, string>;
  labels?: Record<string, string>;
  name?: string;
  namespace?: string;
}

export async function kindOf(model: Model, { kindOverride }: Filters): Promise<Exclude<Kind, string>> {
  // Its table also has the kinds that the program has registered.
  const found = kindOverride ?? (await import("kubernetes-fluent-client")).modelToGroupVersionKind(model.name);
  if (!found) throw invalid(`the kind of ${model.name} is not known; call RegisterKind, or give kindOverride`);
  if (found.group && !found.version) throw invalid(`the kind of ${model.name} has no version`);
  return {
    apiVersion: found.group ? `${found.group}/${found.version}` : "v1",
    plural: found.plural || `${found.kind.toLowerCase()}s`,
    kind: found.kind,
  };
}

export function optionsOf(filters: Filters, config: WatchCfg): DropInOptions {
  refuseUnknown(filters, ["namespace", "name", "labels", "fields", "kindOverride"]);
  refuseUnknown(config, ["resyncFailureMax", "resyncDelaySec", "relistIntervalSec", "lastSeenLimitSeconds"]);
  const { namespace, name, labels = {}, fields = {} } = filters;
  return {
    namespace: namespace || undefined,
    allNamespaces: !namespace,
    name: name || undefined,
    labelSelector: Object.entries(labels).map(labelTerm).join(","),
    fieldSelector: Object.entries(fields).map(fieldTerm).join(","),
    retryLimit: config.resyncFailureMax === Infinity ? undefined : config.resyncFailureMax,
    retryDelay: milliseconds(config.resyncDelaySec, 0),
    auditInterval: milliseconds(config.relistIntervalSec, 1),
    maxStaleness: milliseconds(config.lastSeenLimitSeconds, 5),
  };
}

function milliseconds(seconds: number | undefined, least: number): number | undefined {
  return seconds === undefined ? undefined : Math.max(seconds, least) * 1000;
}

function fieldTerm([field, value]: [string, string]): string {
  return `${field}=${value.replace(/[\\,=]/g, "\\$&")}`;
}

/** An empty value asks only that the label exists. */
function labelTerm([key, value]: [string, string]): string {
  const term = value ? `${key}=${value}` : key;
  // A selector has no escapes, so other characters would become its syntax.
  if (!/^[\w./-]+(=[\w.-]+)?$/.test(term)) throw invalid(`${JSON.stringify(term)} is not a label`);
  return term;
}
