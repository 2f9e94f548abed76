import { VigilError } from "./error.js";
import { platformFile } from "./platform.js";

export type { Feed, Found, Mirror, Session as NativeSession, Store } from "../addon.js";

export const addon: typeof import("../addon.js") = require(platformFile("kube-vigil.node"));
addon.setErrorFactory((details) => new VigilError(JSON.parse(details)));
