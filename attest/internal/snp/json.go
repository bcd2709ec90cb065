package snp

import "encoding/json"

// FromJSON rebuilds a report that was saved field by field, with byte strings
// as arrays, as the Rust sev crate and Trustee do. It returns nil if the object
// is not one. A field that is lost on the way makes the signature fail.
func FromJSON(members map[string]json.RawMessage) *Report {
	if members["signature"] == nil || members["reported_tcb"] == nil || members["sig_algo"] == nil {
		return nil
	}
	var r Report
	ok := true
	set := func(raw json.RawMessage, f Field) {
		var n uint64
		var b []byte
		switch {
		case raw == nil:
		case json.Unmarshal(raw, &n) == nil:
			r.SetUint(f, n)
		case json.Unmarshal(raw, &b) == nil && len(b) == f.size:
			copy(r.Bytes(f), b)
		default:
			ok = false
		}
	}
	byteOf := func(f Field, i int) Field { return Field{f.offset + i, 1} }
	for name, f := range map[string]Field{
		"version": Version, "guest_svn": GuestSVN, "policy": Policy, "family_id": FamilyID, "image_id": ImageID,
		"vmpl": VMPL, "sig_algo": Algorithm, "plat_info": PlatformInfo, "key_info": SignerInfo, "_author_key_en": SignerInfo,
		"report_data": ReportData, "measurement": Measurement, "host_data": HostData,
		"id_key_digest": IDKeyDigest, "author_key_digest": AuthorKeyDigest, "report_id": ReportID, "report_id_ma": ReportIDMA,
		"cpuid_fam_id": byteOf(CPUID, 0), "cpuid_mod_id": byteOf(CPUID, 1), "cpuid_step": byteOf(CPUID, 2),
		"chip_id": ChipID, "launch_mit_vector": LaunchMitVector, "current_mit_vector": CurrentMitVector,
	} {
		set(members[name], f)
	}
	object := func(name string) (inner map[string]json.RawMessage) {
		if raw := members[name]; raw != nil && json.Unmarshal(raw, &inner) != nil {
			ok = false
		}
		return inner
	}
	for name, f := range map[string]Field{"current": Firmware, "committed": CommittedFirmware} {
		for i, part := range []string{"build", "minor", "major"} {
			set(members[name+"_"+part], byteOf(f, i))
			set(object(name)[part], byteOf(f, i))
		}
	}
	signature := object("signature")
	set(signature["r"], SignatureR)
	set(signature["s"], SignatureS)
	for name, f := range map[string]Field{
		"current_tcb": CurrentTCB, "reported_tcb": ReportedTCB, "committed_tcb": CommittedTCB, "launch_tcb": LaunchTCB,
	} {
		var t TCB
		ok = ok && json.Unmarshal(members[name], &t) == nil
		r.SetTCB(f, r.Layout(), t)
	}
	if !ok {
		return nil
	}
	return &r
}
