export { type ErrorCallback, type ListPromise, ListWatch, type ObjectCallback, makeInformer } from "./informer.js";
export { Watch } from "./watch.js";

export const ADD = "add";
export const UPDATE = "update";
export const CHANGE = "change";
export const DELETE = "delete";
export const CONNECT = "connect";
export const ERROR = "error";
