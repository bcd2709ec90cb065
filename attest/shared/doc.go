// Package shared is the home of code that several top-level folders need. It is not API:
// any name below it may change in any release.
//
// It stands under attest since every folder may import that one. Its packages import
// nothing else of Cloister's, and package attest itself imports none of them.
package shared
