/** The path of a file in the package that holds this platform's addon and command. */
export function platformFile(name: string): string {
  const platformPackage = `@kube-vigil/${process.platform}-${process.arch}${libcSuffix()}`;
  try {
    return require.resolve(`${platformPackage}/${name}`);
  } catch (cause) {
    throw new Error(`kube-vigil needs the package ${platformPackage}, which is not installed`, { cause });
  }
}

function libcSuffix(): string {
  if (process.platform !== "linux") return "";
  // A report would otherwise look up the name of each open socket's peer.
  const report = process.report as NodeJS.ProcessReport & { excludeNetwork: boolean };
  const { excludeNetwork } = report;
  report.excludeNetwork = true;
  const { header } = report.getReport() as { header: { glibcVersionRuntime?: string } };
  report.excludeNetwork = excludeNetwork;
  return header.glibcVersionRuntime ? "-gnu" : "-musl";
}
