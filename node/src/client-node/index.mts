// All of @kubernetes/client-node, with its watches replaced.
export * from "@kubernetes/client-node";
export { type AgeOptions } from "./source.mjs";
export { ListWatch, makeInformer } from "./informer.mjs";
export { Watch } from "./watch.mjs";
