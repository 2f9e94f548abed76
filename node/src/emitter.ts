import { EventEmitter } from "node:events";
import { invalid } from "./error.js";

export const HEALTH_EVENTS = ["stale", "live", "notice"];
/** Node.js itself listens for these, as `once` does for `error`. */
const OF_ANY_EMITTER = ["error", "newListener", "removeListener"];

/** It refuses a listener for an event that would never come. */
export class Emitter<Events extends Record<keyof Events, unknown[]>> extends EventEmitter<Events> {
  readonly #check: (event: string | symbol) => void;

  /** @internal */
  constructor(events: string[], onListener?: (event: string) => void) {
    super();
    this.#check = (event) => {
      if (typeof event === "symbol" || OF_ANY_EMITTER.includes(event)) return;
      if (!events.includes(event)) throw invalid(`there is no event ${event}; expected one of ${events.join(", ")}`);
      onListener?.(event);
    };
    this.removeAllListeners();
  }

  override removeAllListeners(...event: [event?: any]): this {
    const emitter = super.removeAllListeners(...event) as EventEmitter;
    emitter.off("newListener", this.#check).on("newListener", this.#check);
    return this;
  }
}
