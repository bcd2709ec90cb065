package tdx

import (
	"bytes"
	"crypto/x509"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"time"
)

// The members under which Intel's service puts what it signs.
const (
	KindTCBInfo    = "tcbInfo"
	KindQEIdentity = "enclaveIdentity"
)

// A Document is a TCB info or an enclave identity with its signature.
type Document struct {
	Kind string
	Raw  []byte
	// Signed is the bytes under Signature. Content is decoded from them alone,
	// so that no unsigned member beside them can change a value.
	Signed, Signature []byte
	Content
	// Err says why Content is incomplete.
	Err error
}

// Content holds the members of both kinds of Document.
type Content struct {
	ID               string    `json:"id"`
	Version          int       `json:"version"`
	IssueDate        time.Time `json:"issueDate"`
	NextUpdate       time.Time `json:"nextUpdate"`
	EvaluationNumber int       `json:"tcbEvaluationDataNumber"`
	Levels           []Level   `json:"tcbLevels"`

	FMSPC   Hex      `json:"fmspc,omitempty"`
	PCEID   Hex      `json:"pceId,omitempty"`
	TCBType int      `json:"tcbType"`
	Module  *Module  `json:"tdxModule,omitempty"`
	Modules []Module `json:"tdxModuleIdentities,omitempty"`

	Enclave
}

// Enclave identifies a quoting enclave.
type Enclave struct {
	MiscSelect     Hex `json:"miscselect,omitempty"`
	MiscSelectMask Hex `json:"miscselectMask,omitempty"`
	Attributes     Hex `json:"attributes,omitempty"`
	AttributesMask Hex `json:"attributesMask,omitempty"`
	MRSigner       Hex `json:"mrsigner,omitempty"`
	ProductID      int `json:"isvprodid,omitempty"`
}

// Module identifies one major version of the TDX module.
type Module struct {
	ID             string  `json:"id,omitempty"`
	MRSigner       Hex     `json:"mrsigner"`
	Attributes     Hex     `json:"attributes"`
	AttributesMask Hex     `json:"attributesMask"`
	Levels         []Level `json:"tcbLevels,omitempty"`
}

// A Level gives a status to whatever has at least the versions in TCB.
type Level struct {
	TCB        LevelTCB  `json:"tcb"`
	Date       time.Time `json:"tcbDate"`
	Status     string    `json:"tcbStatus"`
	Advisories []string  `json:"advisoryIDs,omitempty"`
}

// LevelTCB has SVN for a module or enclave, and the rest for a platform.
type LevelTCB struct {
	SGX    []Component `json:"sgxtcbcomponents,omitempty"`
	PCESVN int         `json:"pcesvn,omitempty"`
	TDX    []Component `json:"tdxtcbcomponents,omitempty"`
	SVN    int         `json:"isvsvn,omitempty"`
}

// A Component is one of a platform's sixteen versions.
type Component struct {
	SVN int `json:"svn"`
}

// Hex is bytes that JSON holds as hex of either case.
type Hex []byte

// MarshalText implements encoding.TextMarshaler.
func (h Hex) MarshalText() ([]byte, error) { return []byte(hex.EncodeToString(h)), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (h *Hex) UnmarshalText(text []byte) error {
	b, err := hex.DecodeString(string(text))
	*h = b
	return err
}

// ParseDocument reads raw, a JSON object with the given members. It returns nil
// if that is not one of Intel's documents.
func ParseDocument(raw []byte, members map[string]json.RawMessage) *Document {
	for _, kind := range []string{KindTCBInfo, KindQEIdentity} {
		body := members[kind]
		if !bytes.HasPrefix(body, []byte("{")) || members["signature"] == nil {
			continue
		}
		d := &Document{Kind: kind, Raw: raw, Signed: body}
		if d.Err = json.Unmarshal(d.Signed, &d.Content); d.Err == nil {
			d.Err = json.Unmarshal(members["signature"], (*Hex)(&d.Signature))
		}
		return d
	}
	return nil
}

// JoinDocuments reads an object that holds each document as a string, with its
// signature in another member, as the dcap-qvl library saves collateral.
func JoinDocuments(members map[string]json.RawMessage) (documents []*Document) {
	for _, names := range [][2]string{{"tcb_info", KindTCBInfo}, {"qe_identity", KindQEIdentity}} {
		var body string
		signature := members[names[0]+"_signature"]
		if signature == nil || json.Unmarshal(members[names[0]], &body) != nil {
			continue
		}
		var values []byte
		if signature[0] == '[' && json.Unmarshal(signature, &values) == nil {
			signature = fmt.Appendf(nil, `"%x"`, values)
		}
		// Read as it will be saved, since body need not be one JSON value.
		raw := fmt.Appendf(nil, `{%q:%s,"signature":%s}`, names[1], body, signature)
		var joined map[string]json.RawMessage
		if json.Unmarshal(raw, &joined) != nil {
			continue
		}
		if d := ParseDocument(raw, joined); d != nil {
			documents = append(documents, d)
		}
	}
	return documents
}

// SignedBy reports whether cert's key signed the document. Intel signs compact
// JSON, which people save indented; space between tokens changes no value.
func (d *Document) SignedBy(cert *x509.Certificate) bool {
	if SignedBy(cert, d.Signed, d.Signature) {
		return true
	}
	var compact bytes.Buffer
	return json.Compact(&compact, d.Signed) == nil && SignedBy(cert, compact.Bytes(), d.Signature)
}
