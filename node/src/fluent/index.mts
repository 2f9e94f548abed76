// All of kubernetes-fluent-client, with its watcher replaced.
import * as original from "kubernetes-fluent-client";
import { type Replaced, replaceWatcher } from "./replace.mjs";
import type { Watcher as AnyWatcher } from "./watcher.mjs";

export * from "kubernetes-fluent-client";
export { type WatchAction, WatchPhase } from "kubernetes-fluent-client/dist/fluent/shared-types.js";
export type { Filters, WatchCfg } from "./source.mjs";
export { WatchEvent } from "./watcher.mjs";

const replaced = replaceWatcher(original, import.meta.resolve("kubernetes-fluent-client"));
export const K8s: Replaced["K8s"] = replaced.K8s;
export const Watcher: Replaced["Watcher"] = replaced.Watcher;
export type Watcher<M extends original.GenericClass> = AnyWatcher<M>;
