package attest

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"strconv"
)

// Hex is a byte string that prints, and encodes as JSON, in lower-case hex.
type Hex []byte

func (h Hex) String() string { return hex.EncodeToString(h) }

// MarshalText implements encoding.TextMarshaler.
func (h Hex) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, h), nil }

// UnmarshalText implements encoding.TextUnmarshaler. It takes either case.
func (h *Hex) UnmarshalText(text []byte) (err error) {
	*h, err = hex.AppendDecode(nil, text)
	return err
}

// Bits is a bit field that prints, and encodes as JSON, like "0x30000".
type Bits uint64

// Has reports whether bit n is set.
func (b Bits) Has(n int) bool { return b>>n&1 == 1 }

func (b Bits) String() string { return fmt.Sprintf("%#x", uint64(b)) }

// MarshalText implements encoding.TextMarshaler.
func (b Bits) MarshalText() ([]byte, error) { return []byte(b.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Bits) UnmarshalText(text []byte) error {
	n, err := strconv.ParseUint(string(text), 0, 64)
	*b = Bits(n)
	return err
}

// Claims is what a piece of evidence says. It is true only as far as the
// checks of the Result that holds it have passed. Of SNP, TDX and TPM, one is set
// for each part of the evidence.
type Claims struct {
	// Product is the processor generation: Milan, Genoa (which covers Siena
	// and Bergamo, as AMD's roots do) or Turin; Sapphire Rapids, Emerald Rapids,
	// Granite Rapids or Sierra Forest. It is empty for a TPM and where unknown.
	Product string `json:"product,omitempty"`
	// Version is that of the report or quote format.
	Version int `json:"version"`
	// Signer is the kind of signing key: vcek, vlek, none, pck or ak.
	Signer string `json:"signer"`

	// Measurement is MEASUREMENT (SNP), MRTD (TDX) or the PCR digest (TPM).
	Measurement Hex `json:"measurement"`
	// ReportData is the 64 bytes that the guest chose, or a TPM quote's nonce.
	ReportData Hex `json:"report_data"`
	// HostData is HOST_DATA (SNP, 32 bytes) or MRCONFIGID (TDX, 48 bytes).
	HostData Hex `json:"host_data"`
	// RTMRs are the four run-time registers of a TDX guest.
	RTMRs []Hex `json:"rtmrs,omitempty"`
	// Debug says that the host may read or profile the guest.
	Debug bool `json:"debug"`

	// TCBStatus merges the statuses of a TDX platform, its module and its
	// quoting enclave. It is empty unless Verify had sound collateral.
	TCBStatus TCBStatus `json:"tcb_status,omitempty"`
	// Advisories are the ids of Intel's advisories that apply, sorted.
	Advisories []string `json:"advisory_ids,omitempty"`

	SNP *SNPClaims `json:"snp,omitempty"`
	TDX *TDXClaims `json:"tdx,omitempty"`
	TPM *TPMClaims `json:"tpm,omitempty"`
}

// plus adds the claims of a part for which the part of c vouches. The report data
// of c went into that, so the nonce is the later part's.
func (c Claims) plus(later Claims) Claims {
	c.ReportData, c.Debug = later.ReportData, c.Debug || later.Debug
	c.SNP, c.TDX, c.TPM = cmp.Or(c.SNP, later.SNP), cmp.Or(c.TDX, later.TDX), cmp.Or(c.TPM, later.TPM)
	return c
}

// SNPClaims are the fields of an SEV-SNP report, by AMD's names.
type SNPClaims struct {
	// Policy is the guest policy. The fields that follow decode it; bit 19 is
	// Claims.Debug.
	Policy         Bits `json:"policy"`
	SMTAllowed     bool `json:"smt_allowed"`     // bit 16
	MigrationAgent bool `json:"migration_agent"` // bit 18: an agent may export the guest's memory
	SingleSocket   bool `json:"single_socket"`   // bit 20

	// PlatformInfo describes the host. The fields that follow decode it.
	PlatformInfo       Bits `json:"platform_info"`
	SMTEnabled         bool `json:"smt_enabled"`          // bit 0
	TSMEEnabled        bool `json:"tsme_enabled"`         // bit 1
	ECCEnabled         bool `json:"ecc_enabled"`          // bit 2
	RAPLDisabled       bool `json:"rapl_disabled"`        // bit 3
	CiphertextHiding   bool `json:"ciphertext_hiding"`    // bit 4
	AliasCheckComplete bool `json:"alias_check_complete"` // bit 5

	// VMPL is the privilege level that asked for the report; 0 is the highest.
	// A report that the host asked for has 0xffffffff.
	VMPL            uint32 `json:"vmpl"`
	GuestSVN        uint32 `json:"guest_svn"`
	SignerInfo      Bits   `json:"signer_info"`
	FamilyID        Hex    `json:"family_id"`
	ImageID         Hex    `json:"image_id"`
	IDKeyDigest     Hex    `json:"id_key_digest"`
	AuthorKeyDigest Hex    `json:"author_key_digest"`
	ReportID        Hex    `json:"report_id"`
	ReportIDMA      Hex    `json:"report_id_ma"`
	// ChipID has 64 bytes. Turin fills 8, and a host may mask it to zeros.
	ChipID Hex `json:"chip_id"`

	// ReportedTCB is the version that the signing key was derived for.
	ReportedTCB TCB `json:"reported_tcb_parts"`
	CurrentTCB  TCB `json:"current_tcb_parts"`
	// CommittedTCB is the oldest version that the host can roll back to.
	CommittedTCB TCB `json:"committed_tcb_parts"`
	// LaunchTCB is the version under which the guest started.
	LaunchTCB TCB `json:"launch_tcb_parts"`
	// The same four, as the report's eight bytes.
	RawReportedTCB  Hex `json:"reported_tcb"`
	RawCurrentTCB   Hex `json:"current_tcb"`
	RawCommittedTCB Hex `json:"committed_tcb"`
	RawLaunchTCB    Hex `json:"launch_tcb"`

	// Firmware and CommittedFirmware read "major.minor.build".
	Firmware          string `json:"firmware"`
	CommittedFirmware string `json:"committed_firmware"`
	// CPUID is present from report version 3.
	CPUID *CPUID `json:"cpuid,omitempty"`
	// The mitigation vectors are present from report version 5.
	LaunchMitVector  *Bits `json:"launch_mit_vector,omitempty"`
	CurrentMitVector *Bits `json:"current_mit_vector,omitempty"`

	// The rest comes from the VCEK or VLEK certificate, if one is at hand.
	CertProductName string `json:"cert_product_name,omitempty"`
	CertTCB         *TCB   `json:"cert_tcb_parts,omitempty"`
	CertHWID        Hex    `json:"cert_hwid,omitempty"`
	CertCSPID       string `json:"cert_csp_id,omitempty"`
}

// TCB holds the security version of each part of AMD's firmware.
type TCB struct {
	FMC        uint8 `json:"fmc"` // zero before Turin
	Bootloader uint8 `json:"bootloader"`
	TEE        uint8 `json:"tee"`
	SNP        uint8 `json:"snp"`
	Microcode  uint8 `json:"microcode"`
}

// AtLeast reports whether no part of t is older than that part of floor.
func (t TCB) AtLeast(floor TCB) bool {
	return t.FMC >= floor.FMC && t.Bootloader >= floor.Bootloader && t.TEE >= floor.TEE &&
		t.SNP >= floor.SNP && t.Microcode >= floor.Microcode
}

func (t TCB) String() string {
	s := fmt.Sprintf("bootloader=%d tee=%d snp=%d microcode=%d", t.Bootloader, t.TEE, t.SNP, t.Microcode)
	if t.FMC != 0 {
		s = fmt.Sprintf("fmc=%d %s", t.FMC, s)
	}
	return s
}

// CPUID identifies a processor model.
type CPUID struct {
	Family   uint8 `json:"family"`
	Model    uint8 `json:"model"`
	Stepping uint8 `json:"stepping"`
}

// TCBStatus is Intel's judgement of a platform's patch level.
type TCBStatus string

// Intel's statuses, and NoMatchingLevel for a platform that is below every
// level Intel lists. That one and Revoked also fail CheckTCBLevel.
const (
	UpToDate                          TCBStatus = "UpToDate"
	SWHardeningNeeded                 TCBStatus = "SWHardeningNeeded"
	ConfigurationNeeded               TCBStatus = "ConfigurationNeeded"
	ConfigurationAndSWHardeningNeeded TCBStatus = "ConfigurationAndSWHardeningNeeded"
	OutOfDate                         TCBStatus = "OutOfDate"
	OutOfDateConfigurationNeeded      TCBStatus = "OutOfDateConfigurationNeeded"
	Revoked                           TCBStatus = "Revoked"
	NoMatchingLevel                   TCBStatus = "NoMatchingLevel"
)

// TDXClaims are the fields of a TDX quote that Claims itself does not hold.
type TDXClaims struct {
	// TDAttributes is in wire order. The fields that follow decode it; any of
	// bits 0 to 15, Intel's "under debug" and "under profiling", sets Claims.Debug.
	TDAttributes  Hex  `json:"td_attributes"`
	SEPTVEDisable bool `json:"sept_ve_disable"` // bit 28: the host cannot cause #VE on private memory
	Migratable    bool `json:"migratable"`      // bit 29
	PerfMon       bool `json:"perfmon"`         // bit 63

	XFAM           Hex `json:"xfam"`
	MROwner        Hex `json:"mrowner"`
	MROwnerConfig  Hex `json:"mrownerconfig"`
	TEETCBSVN      Hex `json:"tee_tcb_svn"`
	MRSeam         Hex `json:"mrseam"`
	MRSignerSeam   Hex `json:"mrsignerseam"`
	SeamAttributes Hex `json:"seam_attributes"`
	QEISVSVN       int `json:"qe_isvsvn"`

	// BodyType is 2 (TDX 1.0), 3 (TDX 1.5) or 4 (TDX 1.5, extended) in a version
	// 5 quote, else zero.
	BodyType int `json:"body_type,omitempty"`
	// TEETCBSVN2 and MRServiceTD exist from body type 3. MRServiceTD is not
	// zero when a service TD, such as a migration TD, is bound to the guest.
	TEETCBSVN2  Hex `json:"tee_tcb_svn2,omitempty"`
	MRServiceTD Hex `json:"mrservicetd,omitempty"`
	// These exist in body type 4. ServiceTDExt is the rest of that body, as it
	// stands: the service TDs of a guest that can migrate, and its first host.
	VMID         Hex `json:"vmid,omitempty"`
	TDID         Hex `json:"td_id,omitempty"`
	DevInfo      Hex `json:"devinfo,omitempty"`
	ServiceTDExt Hex `json:"servtd_ext,omitempty"`

	// These come from the PCK certificate. PPID identifies the platform.
	FMSPC            Hex   `json:"fmspc"`
	PPID             Hex   `json:"ppid"`
	PCKSGXComponents []int `json:"pck_sgx_components"`
	PCKPCESVN        int   `json:"pck_pcesvn"`

	// TCBParts and TCBEvaluationDataNumber are set with Claims.TCBStatus. The
	// number is the lower of the TCB info's and the QE identity's.
	TCBParts                *TCBParts `json:"tcb_parts,omitempty"`
	TCBEvaluationDataNumber int       `json:"tcb_evaluation_data_number,omitempty"`
	// Events counts the entries of the event log that Verify replayed.
	Events int `json:"ccel_events,omitempty"`
}

// TCBParts are the statuses that Claims.TCBStatus merges.
type TCBParts struct {
	Platform TCBStatus `json:"platform"`
	// Module is empty for a TDX module too old to have a status of its own.
	Module TCBStatus `json:"module,omitempty"`
	QE     TCBStatus `json:"qe"`
}

// TPMClaims are the fields of a TPM 2.0 quote. Its nonce is Claims.ReportData.
type TPMClaims struct {
	// Bank is the hash of the quoted PCRs: sha1, sha256, sha384 or sha512.
	Bank string `json:"bank"`
	// SignatureHash is set once Verify has found the signature valid.
	SignatureHash string `json:"signature_hash,omitempty"`
	// Selection lists the quoted PCRs.
	Selection []int `json:"pcr_selection"`
	// PCRs holds their values, if values that give the PCR digest are at hand.
	PCRs map[int]Hex `json:"pcrs,omitempty"`

	Clock           uint64 `json:"clock"`
	ResetCount      uint32 `json:"reset_count"`
	RestartCount    uint32 `json:"restart_count"`
	FirmwareVersion Bits   `json:"firmware_version"`

	// Events and PCRsInLog describe the event log that Verify replayed.
	Events    int   `json:"events,omitempty"`
	PCRsInLog []int `json:"pcrs_in_log,omitempty"`
}
