export type { Filters, WatchCfg } from "./source.js";
export { type WatchAction, WatchEvent, WatchPhase, Watcher } from "./watcher.js";
