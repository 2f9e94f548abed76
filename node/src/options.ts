// An option that is dropped in silence would widen a filter or lift a limit, so each is checked.
import { invalid } from "./error.js";

/** JSON would leave a function out, and turn NaN and Infinity into null. */
export function toJson(settings: unknown): string {
  return JSON.stringify(settings ?? null, (name, value: unknown) => {
    const isLost = typeof value === "number" ? !Number.isFinite(value) : ["function", "symbol"].includes(typeof value);
    if (isLost) throw invalid(`${name || "an argument"} cannot be ${typeof value === "number" ? value : `a ${typeof value}`}`);
    return value;
  });
}

/** Only an object's own members are read, so it must inherit nothing but methods. */
export function refuseHidden(options: unknown): void {
  if (typeof options !== "object" || options === null) throw invalid("the options must be an object");
  for (let parent = Object.getPrototypeOf(options); parent && Object.getPrototypeOf(parent); parent = Object.getPrototypeOf(parent)) {
    const isMethod = (key: PropertyKey): boolean => typeof Object.getOwnPropertyDescriptor(parent, key)?.value === "function";
    if (!Reflect.ownKeys(parent).every(isMethod)) throw invalid("the options must be a plain object, with no inherited members");
  }
}

export function refuseUnknown(options: unknown, known: readonly string[]): void {
  if (typeof options !== "object" || options === null) throw invalid(`expected an object with ${known.join(", ")}`);
  refuseHidden(options);
  const [unknown] = Object.entries(options).find(([name, value]) => value !== undefined && !known.includes(name)) ?? [];
  if (unknown !== undefined) throw invalid(`unknown option ${unknown}; expected one of ${known.join(", ")}`);
  const [empty] = Object.entries(options).find(([, value]) => value === null) ?? [];
  if (empty !== undefined) throw invalid(`${empty} cannot be null; leave it out for the default`);
}

export function milliseconds(value: unknown): number {
  if (typeof value !== "number") throw invalid(`expected a number of milliseconds, and not a value of type ${typeof value}`);
  return value;
}
