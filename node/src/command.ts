#!/usr/bin/env node
// Runs kubectl-vigil, and stands in for it towards whoever started us.
import { spawn } from "node:child_process";
import { constants } from "node:os";
import { isatty } from "node:tty";
import { platformFile } from "./platform.js";

const program = platformFile(process.platform === "win32" ? "kubectl-vigil.exe" : "kubectl-vigil");
const child = spawn(program, process.argv.slice(2), { stdio: "inherit" });

// A terminal sends these two to the command itself, and a second Ctrl-C often means "abort".
const typed: NodeJS.Signals[] = ["SIGINT", "SIGQUIT"];
for (const signal of [...typed, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"] satisfies NodeJS.Signals[]) {
  if (!(signal in constants.signals)) continue;
  process.on(signal, () => {
    if (!(isatty(0) && typed.includes(signal))) child.kill(signal);
  });
}
child.on("error", (error) => {
  console.error(`error: cannot run ${program}: ${error.message}`);
  process.exit(126);
});
child.on("exit", (code, signal) => process.exit(signal ? 128 + constants.signals[signal] : code));
