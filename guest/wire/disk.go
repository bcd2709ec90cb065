package wire

// A root disk is an EROFS file system followed at once by its dm-verity hash
// tree: format 1, SHA-256, no salt, no superblock. The file system has two
// entries, so that the root hash covers how an image starts as well as its files.
const (
	DiskBlockSize = 4096
	DiskRoot      = "rootfs"      // the image's files
	DiskConfig    = "config.json" // an ImageConfig
)

// ImageConfig is the part of an OCI configuration that affects a run.
type ImageConfig struct {
	// Version is that of the conversion which made the disk.
	Version    int      `json:"version"`
	Env        []string `json:"env,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	WorkingDir string   `json:"working_dir,omitempty"`
	// UID and GID are the image's User, resolved against its own files.
	// The agent replaces a zero with an unprivileged id.
	UID uint32 `json:"uid,omitempty"`
	GID uint32 `json:"gid,omitempty"`
}
