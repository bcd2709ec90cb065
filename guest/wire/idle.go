package wire

// ServiceIdle is opened by a sandbox's agent, and stays open. For each byte that
// the host sends, the agent answers 1 if the sandbox has been idle since the last,
// and otherwise 0.
const ServiceIdle byte = 3
