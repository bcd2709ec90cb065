package wire

// ServiceIdle is opened by a sandbox's agent, and stays open. For each byte that
// the host sends, the agent answers 1 if the sandbox has been idle since the last,
// and otherwise 0.
const ServiceIdle byte = 3

// ServiceFinished carries nothing. It says that a kept VM's workload has ended, and not
// how. The host could see as much from its processors.
const ServiceFinished byte = 4

// ServiceDiskFailed carries nothing. It says that the guest is about to stop because of
// its scratch disk, for an owner who is not there to be told.
const ServiceDiskFailed byte = 5
